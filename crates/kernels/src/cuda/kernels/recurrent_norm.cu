// Norms and gates the readouts of one row. A team of `norm_team` threads, a power of two, takes each run of
// `norm_width` columns, with 16 values to a thread.

// The whole block calls this once.
DEVICE float team_sum(float x, u32 team) {
    __shared__ float warp_sums[32];
    for (u32 distance = min(team, 32) / 2; distance; distance /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, distance);
    if (team <= 32) return x;
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = x;
    __syncthreads();
    const u32 first_warp = (threadIdx.x & ~(team - 1)) / 32, lane = threadIdx.x % 32;
    return warp_sum(lane < team / 32 ? warp_sums[first_warp + lane] : 0.0f);
}

// The bases move only here, since every block of the two kernels before reads them.
DEVICE void move_base(const Recurrent& layer, const StateSpan& span) {
    if (span.rows == 0) return;
    const Sequence sequence(layer, span);
    const int base = base_after(read_base(sequence), sequence.confirmed());
    await_earlier_kernels();
    *(u32*)sequence.page = base;
}

// Blocks with a `blockIdx.x` of 0 move the bases, and the others take the row before that number.
KERNEL __launch_bounds__(1024) norm_readouts(const Recurrent layer) {
    admit_next_kernel();
    const u32 thread = blockIdx.y * blockDim.x + threadIdx.x, team = layer.norm_team, width = layer.value_width();
    if (blockIdx.x == 0) {
        for (u32 span = thread; span < layer.span_count; span += gridDim.y * blockDim.x) move_base(layer, layer.spans[span]);
        return;
    }
    const u64 row = blockIdx.x - 1;
    const u32 run_start = thread / team * layer.norm_width, run_end = min(run_start + layer.norm_width, width);
    auto column = [&](u32 i) { return run_start + 4 * (i * team + (thread & (team - 1))); };
    auto times = [](float4 x, float4 y) { return float4{x.x * y.x, x.y * y.y, x.z * y.z, x.w * y.w}; };

    float4 gains[4] = {}, readouts[4] = {}, gates[4] = {};
    UNROLL for (u32 i = 0; i < 4; i++) {
        if (column(i) < run_end) gains[i] = *(const float4*)(layer.norm_gain + column(i));
    }
    await_earlier_kernels();
    UNROLL for (u32 i = 0; i < 4; i++) {
        // Threads without columns load valid ones too, so that all loads are under way at once.
        const u32 loaded = min(column(i), width - 4);
        readouts[i] = load_four((const Carried*)layer.readouts + row * width + loaded);
        gates[i] = *(const float4*)(layer.rows + row * layer.stride + layer.gate_column + loaded);
    }
    float squares = 0;
    UNROLL for (u32 i = 0; i < 4; i++) {
        const float4 z = gates[i], gated = times(readouts[i], {silu(z.x), silu(z.y), silu(z.z), silu(z.w)});
        squares += column(i) < run_end ? sum_of_squares(KIND == DeltaNet ? readouts[i] : gated) : 0.0f;
        readouts[i] = times(gated, gains[i]);
    }
    const float scale = rsqrtf(team_sum(squares, team) / layer.norm_width + layer.norm_epsilon);
    UNROLL for (u32 i = 0; i < 4; i++) {
        if (column(i) < run_end) store_four(layer.out + row * layer.out_stride + column(i), times(readouts[i], {scale, scale, scale, scale}));
    }
}
