// Operations on one row at a time, `blockIdx.x`. Rows are padded to their stride, and an operand's padding stays zero.

DEVICE u32 grid_column() { return blockIdx.y * blockDim.x + threadIdx.x; }

// Every thread of the block gets the sum. `sums` is shared, and serves one call.
DEVICE float block_sum(float x, float* sums) {
    x = warp_sum(x);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = x;
    __syncthreads();
    return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? sums[threadIdx.x % 32] : 0.0f);
}

KERNEL embed(const u32* tokens, const Element* table, u32 vocabulary, float scale, u32 stride, float* out) {
    take_turn();
    u32 column = grid_column();
    u64 token = checked(tokens[blockIdx.x], vocabulary);
    if (column < stride) out[(u64)blockIdx.x * stride + column] = widen(table[token * stride + column]) * scale;
}

KERNEL angles(const u32* positions, const float* frequencies, const float* magnitudes, u32 count, u32 stride, float* out) {
    take_turn();
    u32 column = grid_column();
    float* row = out + (u64)blockIdx.x * stride;
    if (column >= count) return;
    float sine, cosine;
    sincosf((float)positions[blockIdx.x] * frequencies[column], &sine, &cosine);
    row[column] = cosine * magnitudes[column];
    row[count + column] = sine * magnitudes[column];
}

KERNEL gather(const u32* rows, const uint4* x, u32 row_count, u32 stride, uint4* out) {
    take_turn();
    u32 column = grid_column();
    u64 row = checked(rows[blockIdx.x], row_count);
    if (column < stride) out[(u64)blockIdx.x * stride + column] = x[row * stride + column];
}

// A thread's share of a row that its block has to itself. Each thread keeps 16 values in registers, so the order of a
// sum depends on the width alone.
struct RowShare {
    float4 fours[4];

    static DEVICE u32 column(u32 i) { return 4 * (i * blockDim.x + threadIdx.x); }

    DEVICE RowShare(const float* row, u32 width) {
        UNROLL for (u32 i = 0; i < 4; i++) fours[i] = column(i) < width ? *(const float4*)(row + column(i)) : float4{};
    }

    // The whole block calls this once.
    DEVICE void normalize(const RowShare& gains, float epsilon, u32 width) {
        __shared__ float sums[32];
        float sum = 0;
        UNROLL for (u32 i = 0; i < 4; i++) {
            const float4 v = zero_past(fours[i], column(i), width);
            sum += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
        }
        const float scale = 1.0f / sqrtf(block_sum(sum, sums) / width + epsilon);
        UNROLL for (u32 i = 0; i < 4; i++) {
            const float4 v = fours[i], g = gains.fours[i];
            fours[i] = {v.x * scale * g.x, v.y * scale * g.y, v.z * scale * g.z, v.w * scale * g.w};
        }
    }

    DEVICE void store_operand(Element* row, u32 width) const {
        UNROLL for (u32 i = 0; i < 4; i++) {
            if (column(i) < width) store_four(row + column(i), zero_past(fours[i], column(i), width));
        }
    }

    DEVICE void store(float* row, u32 width) const {
        UNROLL for (u32 i = 0; i < 4; i++) {
            if (column(i) < width) *(float4*)(row + column(i)) = zero_past(fours[i], column(i), width);
        }
    }
};

// Writes to `out`, or back to `x` if that is null.
KERNEL __launch_bounds__(1024) rms_norm(float* x, const float* gain, float epsilon, u32 width, u32 stride, Element* out) {
    admit_next_kernel();
    const u64 start = (u64)blockIdx.x * stride;
    const RowShare gains(gain, width);
    await_earlier_kernels();
    RowShare row(x + start, width);
    row.normalize(gains, epsilon, width);
    if (out) row.store_operand(out + start, width);
    else row.store(x + start, width);
}

// residual = (residual + weight * norm(x)) * scale, with no norm if `gain` is null.
KERNEL __launch_bounds__(1024)
    add_branch(const float* x, const float* gain, float epsilon, float weight, float scale, u32 width, u32 stride, float* residual) {
    admit_next_kernel();
    const u64 start = (u64)blockIdx.x * stride;
    const RowShare gains(gain, gain ? width : 0);
    await_earlier_kernels();
    RowShare branch(x + start, width), row(residual + start, width);
    if (gain) branch.normalize(gains, epsilon, width);
    auto join = [&](float sum, float term) { return (sum + weight * term) * scale; };
    UNROLL for (u32 i = 0; i < 4; i++) {
        const float4 r = row.fours[i], b = branch.fours[i];
        row.fours[i] = {join(r.x, b.x), join(r.y, b.y), join(r.z, b.z), join(r.w, b.w)};
    }
    row.store(residual + start, width);
}

KERNEL soft_cap(float* x, float cap, u32 width, u32 stride) {
    take_turn();
    const u32 column = 4 * grid_column();
    if (column >= width) return;
    float4& four = *(float4*)(x + (u64)blockIdx.x * stride + column);
    auto capped = [&](float x) { return cap * tanhf(x / cap); };
    const float4 v = four;
    four = {capped(v.x), capped(v.y), capped(v.z), capped(v.w)};
}

KERNEL add_bias(const float* bias, u32 stride, float* out) {
    take_turn();
    u32 column = grid_column();
    if (column < stride) out[(u64)blockIdx.x * stride + column] += bias[column];
}

// Rows of `gates` and of `ups` lie `in_stride` apart.
KERNEL apply_gate(const float* gates, const float* ups, u32 in_stride, const Gating gating, u32 width, u32 stride, Element* out) {
    take_turn();
    u32 column = 4 * grid_column();
    if (column >= width) return;
    const u64 at = (u64)blockIdx.x * in_stride + column;
    float4 g = *(const float4*)(gates + at), u = *(const float4*)(ups + at);
    float4 result = {gated(g.x, u.x, gating), gated(g.y, u.y, gating), gated(g.z, u.z, gating), gated(g.w, u.w, gating)};
    store_four(out + (u64)blockIdx.x * stride + column, zero_past(result, column, width));
}

// `gates` has a row's width, or 1.
KERNEL scale_by_sigmoid(const float* gates, u32 gate_width, u32 gate_stride, u32 width, u32 stride, Element* x) {
    struct alignas(4 * sizeof(Element)) Four {
        Element x, y, z, w;
    };
    take_turn();
    const u32 column = 4 * grid_column();
    if (column >= width) return;
    const float* row = gates + (u64)blockIdx.x * gate_stride;
    const float4 g = gate_width == 1 ? float4{row[0], row[0], row[0], row[0]} : *(const float4*)(row + column);
    Element* four = x + (u64)blockIdx.x * stride + column;
    const Four v = *(const Four*)four;
    const auto scaled = [](Element value, float gate) { return times_sigmoid(widen(value), gate); };
    store_four(four, zero_past({scaled(v.x, g.x), scaled(v.y, g.y), scaled(v.z, g.z), scaled(v.w, g.w)}, column, width));
}
