// The kernels for experts that do not depend on the type of their weights.

// A warp for each row.
KERNEL route(const Router router, u32 rows) {
    take_turn();
    if (blockIdx.x == 0 && threadIdx.x < 2) router.works_taken()[threadIdx.x] = 0;
    const u32 row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (row < min(rows, *router.live_rows)) router.record(row, router.choose(row));
}

// Counts the routed experts that had rows, and empties their groups.
DEVICE void clear_groups(const Router& router, u64* experts_read) {
    for (u32 expert = threadIdx.x; expert < router.count; expert += blockDim.x) {
        if (router.groups.sizes[expert] == 0) continue;
        router.groups.sizes[expert] = 0;
        if (!SHARED_EXPERTS || expert < router.routed_count()) atomicAdd(experts_read, 1ull);
    }
}

// Sums the weighted outputs of the row `blockIdx.x`, from the highest rank to the lowest. A thread takes four columns.
// The grid has one more row, for `clear_groups`.
KERNEL __launch_bounds__(256) combine(
        const Router router, const Output* outputs, u32 width, u32 stride, u32 accumulate, float* out, u64* experts_read) {
    constexpr u32 AT_ONCE = 8 + SHARED_EXPERTS;
    admit_next_kernel();
    const u32 row = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x), live_rows = *router.live_rows;
    await_earlier_kernels();
    if (row == gridDim.x - 1) {
        if (blockIdx.y == 0) clear_groups(router, experts_read);
        return;
    }
    if (column >= width || row >= live_rows) return;
    float4* result = (float4*)(out + (u64)row * stride + column);
    const float4 old = accumulate ? *result : float4{};
    float4 sum = {};
    ROLLED for (u32 first = 0; first < router.top_k; first += AT_ONCE) {
        float weights[AT_ONCE] = {};
        float4 values[AT_ONCE] = {};
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            const u32 pair = row * router.top_k + first + i;
            if (first + i < router.top_k) weights[i] = router.weights[pair], values[i] = load_four(outputs + (u64)pair * stride + column);
        }
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            const float w = weights[i];
            const float4 v = values[i];
            sum = {fmaf(w, v.x, sum.x), fmaf(w, v.y, sum.y), fmaf(w, v.z, sum.z), fmaf(w, v.w, sum.w)};
        }
    }
    *result = {old.x + sum.x, old.y + sum.y, old.z + sum.z, old.w + sum.w};
}

// Lays out the tile `blockIdx.x` of a row-major matrix, in which a couple starts `step` rows after the one before and
// its second row lies `distance` rows below its first. A thread writes 16 bytes.
KERNEL lay_out_tiles(const Element* matrix, u32 inner, u32 step, u32 distance, uint4* out) {
    const u32 index = blockIdx.y * blockDim.x + threadIdx.x, pieces = inner * sizeof(Element);
    if (index >= pieces) return;
    uint4* to = out + (u64)blockIdx.x * pieces + index;
#if defined(FORMAT_F32)
    // The tile's rows, couple by couple.
    const u32 row = index / (inner / 4);
    *to = ((const uint4*)(matrix + ((u64)(8 * blockIdx.x + row / 2) * step + row % 2 * distance) * inner))[index % (inner / 4)];
#else
    // For each step of 16 columns, what each lane gives to `multiply_add`.
    const u32 lane = index % 32;
    const u32* first = (const u32*)(matrix + (u64)(8 * blockIdx.x + lane / 4) * step * inner + index / 32 * 16) + lane % 4;
    const u32* second = first + (u64)distance * inner / 2;
    *to = {first[0], second[0], first[4], second[4]};
#endif
}

#if defined(FORMAT_F32)

// A warp multiplies one couple of the expert `blockIdx.y` with each pair of its group in turn.
KERNEL grouped_product_f32(const Router router, const Product p) {
    take_turn();
    const u32 expert = blockIdx.y, couple = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    const float* weights = (const float*)(p.weights + p.tile_index(expert, 0) * p.tile_bytes) + (u64)2 * couple * p.inner;
    const float2 bias = p.bias(expert, couple);
    const auto gate = [&](float gate, float up) { return gated(gate, up, p.gating); };
    for (u32 member = 0; member < router.groups.sizes[expert]; member++) {
        const u32 pair = router.groups.of(expert)[member];
        const float* x = p.x + (u64)p.x_row(pair, router.top_k) * p.inner;
        float first = 0, second = 0;
        for (u32 column = lane; column < p.inner; column += 32) {
            first = fmaf(weights[column], x[column], first);
            second = fmaf(weights[p.inner + column], x[column], second);
        }
        first = warp_sum(first), second = warp_sum(second);
        if (!p.is_first) p.store_outputs(couple, bias)(pair, first, second, lane == 0);
        else if (UNGATED) p.store_squared_relu(couple)(pair, first, second, lane == 0);
        else p.store_gated(couple, bias, gate)(pair, first, second, lane == 0);
    }
}

#endif
