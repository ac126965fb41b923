// The encoder's operations on one row at a time, `blockIdx.x`.

// Writes to `out`, or back to `x` if that is null. As in `rms_norm`, each thread keeps 16 values in registers.
KERNEL __launch_bounds__(1024)
    layer_norm(float* x, const float* gain, const float* bias, float epsilon, u32 width, u32 stride, Element* out) {
    __shared__ float sums[2][32];
    take_turn();
    const u64 row = (u64)blockIdx.x * stride;
    float4 values[4];
    float sum = 0, squares = 0;
    UNROLL for (u32 i = 0; i < 4; i++) {
        const u32 column = 4 * (i * blockDim.x + threadIdx.x);
        const float4 v = values[i] = column < width ? zero_past(*(const float4*)(x + row + column), column, width) : float4{};
        sum += (v.x + v.y) + (v.z + v.w);
    }
    const float mean = block_sum(sum, sums[0]) / width;
    UNROLL for (u32 i = 0; i < 4; i++) {
        float4& v = values[i];
        v = zero_past({v.x - mean, v.y - mean, v.z - mean, v.w - mean}, 4 * (i * blockDim.x + threadIdx.x), width);
        squares += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
    }
    const float scale = 1.0f / sqrtf(block_sum(squares, sums[1]) / width + epsilon);
    UNROLL for (u32 i = 0; i < 4; i++) {
        const u32 column = 4 * (i * blockDim.x + threadIdx.x);
        if (column >= width) continue;
        const float4 v = values[i], g = *(const float4*)(gain + column), b = *(const float4*)(bias + column);
        float4 normed = {v.x * scale * g.x + b.x, v.y * scale * g.y + b.y, v.z * scale * g.z + b.z, v.w * scale * g.w + b.w};
        normed = zero_past(normed, column, width);
        if (out) {
            store_four(out + row + column, normed);
        } else {
            *(float4*)(x + row + column) = normed;
        }
    }
}

// Adds the bias, which may be null, so that the products are read only once.
KERNEL activate(const float* products, const float* bias, u32 is_gelu, u32 width, u32 stride, Element* out) {
    take_turn();
    const u32 column = 4 * grid_column();
    if (column >= width) return;
    const u64 at = (u64)blockIdx.x * stride + column;
    const float4 p = *(const float4*)(products + at), b = bias ? *(const float4*)(bias + column) : float4{};
    // Unlike `fmaxf`, the comparison keeps a NaN.
    auto apply = [&](float x) { return is_gelu ? gelu(x) : x < 0 ? 0.0f : x; };
    store_four(out + at, zero_past({apply(p.x + b.x), apply(p.y + b.y), apply(p.z + b.z), apply(p.w + b.w)}, column, width));
}

// Records the card's time in nanoseconds, once all earlier kernels have ended.
KERNEL stamp(u64* time) {
    take_turn();
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
    *time = now;
}
