// Operations on one row at a time, `blockIdx.x`. Rows are padded to their stride, and an operand's padding stays zero.

DEVICE u32 grid_column() { return blockIdx.y * blockDim.x + threadIdx.x; }

DEVICE float4 zero_past(float4 x, u32 column, u32 width) {
    return {column < width ? x.x : 0, column + 1 < width ? x.y : 0, column + 2 < width ? x.z : 0, column + 3 < width ? x.w : 0};
}

KERNEL embed(const u32* tokens, const Element* table, u32 vocabulary, u32 stride, float* out) {
    take_turn();
    u32 column = grid_column();
    u64 token = checked(tokens[blockIdx.x], vocabulary);
    if (column < stride) out[(u64)blockIdx.x * stride + column] = widen(table[token * stride + column]);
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

// Each thread keeps 16 values in registers, so the order of the sum depends on the width alone.
KERNEL __launch_bounds__(1024) rms_norm(const float* x, const float* gain, float epsilon, u32 width, u32 stride, Element* out) {
    __shared__ float sums[32];
    admit_next_kernel();
    float4 gains[4], values[4];
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 column = 4 * (i * blockDim.x + threadIdx.x);
        gains[i] = column < width ? *(const float4*)(gain + column) : float4{};
    }
    await_earlier_kernels();
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 column = 4 * (i * blockDim.x + threadIdx.x);
        values[i] = column < width ? *(const float4*)(x + (u64)blockIdx.x * stride + column) : float4{};
    }
    float sum = 0;
    UNROLL for (u32 i = 0; i < 4; i++) {
        float4 v = zero_past(values[i], 4 * (i * blockDim.x + threadIdx.x), width);
        sum += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
    }
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? sums[threadIdx.x % 32] : 0.0f);
    float scale = 1.0f / sqrtf(sum / width + epsilon);
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 column = 4 * (i * blockDim.x + threadIdx.x);
        float4 v = values[i], g = gains[i];
        float4 normed = {v.x * scale * g.x, v.y * scale * g.y, v.z * scale * g.z, v.w * scale * g.w};
        if (column < width) store_four(out + (u64)blockIdx.x * stride + column, zero_past(normed, column, width));
    }
}

KERNEL add_bias(const float* bias, u32 stride, float* out) {
    take_turn();
    u32 column = grid_column();
    if (column < stride) out[(u64)blockIdx.x * stride + column] += bias[column];
}

// A row of `products` holds `stride` gates and then `stride` ups.
KERNEL apply_gate(const float* products, const Gating gating, u32 width, u32 stride, Element* out) {
    take_turn();
    u32 column = 4 * grid_column();
    if (column >= width) return;
    const float* gates = products + (u64)blockIdx.x * 2 * stride + column;
    float4 g = *(const float4*)gates, u = *(const float4*)(gates + stride);
    float4 result = {gated(g.x, u.x, gating), gated(g.y, u.y, gating), gated(g.z, u.z, gating), gated(g.w, u.w, gating)};
    store_four(out + (u64)blockIdx.x * stride + column, zero_past(result, column, width));
}
