// The product in plain f32. Each output is one chain of multiply-adds over the inner dimension, first to last, so the
// two sizes of block give the same bits.

// A block of 16 x 16 threads computes a square of `64 * PARTS`. A thread has 4 x 4 outputs in each square of 64.
template <u32 PARTS>
DEVICE void multiply_f32(const float* x, const float* weights, float* out, u32 rows, u32 inner, u32 stride, u32 accumulate) {
    constexpr u32 SIDE = 64 * PARTS, DEPTH = 16;
    // By stage, then for `x` and for the weights. The inner dimension comes first, so a thread reads four rows at once.
    __shared__ __align__(16) float tiles[2][2][DEPTH][SIDE + 4];
    take_turn();
    const u32 first_row = blockIdx.y * SIDE, first_column = blockIdx.x * SIDE;
    const u32 own_row = threadIdx.x / 16 * 4, own_column = threadIdx.x % 16 * 4;
    const u32 line = threadIdx.x / 4, depth = threadIdx.x % 4 * 4;

    const float* sources[2][PARTS];
    float4 fetched[2][PARTS];
    UNROLL for (u32 p = 0; p < PARTS; p++) {
        sources[0][p] = x + (u64)min(first_row + 64 * p + line, rows - 1) * inner + depth;
        sources[1][p] = weights + (u64)min(first_column + 64 * p + line, stride - 1) * inner + depth;
        UNROLL for (u32 side = 0; side < 2; side++) fetched[side][p] = *(const float4*)sources[side][p];
    }

    float sums[4 * PARTS][4 * PARTS] = {};
    for (u32 start = 0, stage = 0; start < inner; start += DEPTH, stage ^= 1) {
        UNROLL for (u32 side = 0; side < 2; side++) {
            UNROLL for (u32 p = 0; p < PARTS; p++) {
                const float4 v = fetched[side][p];
                const float values[4] = {v.x, v.y, v.z, v.w};
                UNROLL for (u32 i = 0; i < 4; i++) tiles[stage][side][depth + i][64 * p + line] = values[i];
                if (start + DEPTH < inner) fetched[side][p] = *(const float4*)(sources[side][p] + start + DEPTH);
            }
        }
        // One barrier is enough: a stage is written again only after the next one, which its readers must reach first.
        __syncthreads();
        UNROLL for (u32 k = 0; k < DEPTH; k++) {
            float factors[2][4 * PARTS];
            UNROLL for (u32 side = 0; side < 2; side++) {
                UNROLL for (u32 p = 0; p < PARTS; p++) {
                    const float4 v = *(const float4*)&tiles[stage][side][k][64 * p + (side ? own_column : own_row)];
                    float* to = factors[side] + 4 * p;
                    to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
                }
            }
            UNROLL for (u32 i = 0; i < 4 * PARTS; i++) {
                UNROLL for (u32 j = 0; j < 4 * PARTS; j++) sums[i][j] = fmaf(factors[0][i], factors[1][j], sums[i][j]);
            }
        }
    }

    UNROLL for (u32 i = 0; i < 4 * PARTS; i++) {
        UNROLL for (u32 p = 0; p < PARTS; p++) {
            const u32 row = first_row + i / 4 * 64 + own_row + i % 4, column = first_column + 64 * p + own_column;
            if (row >= rows || column >= stride) continue;
            float4* result = (float4*)(out + (u64)row * stride + column);
            const float4 old = accumulate ? *result : float4{};
            const float* sum = sums[i] + 4 * p;
            *result = {sum[0] + old.x, sum[1] + old.y, sum[2] + old.z, sum[3] + old.w};
        }
    }
}

KERNEL __launch_bounds__(256)
    product_f32_64(const float* x, const float* weights, float* out, u32 rows, u32 inner, u32 stride, u32 accumulate) {
    multiply_f32<1>(x, weights, out, rows, inner, stride, accumulate);
}

KERNEL __launch_bounds__(256, 2)
    product_f32_128(const float* x, const float* weights, float* out, u32 rows, u32 inner, u32 stride, u32 accumulate) {
    multiply_f32<2>(x, weights, out, rows, inner, stride, accumulate);
}
