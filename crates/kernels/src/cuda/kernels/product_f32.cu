// The product in plain f32. A block of 32 x 8 threads computes 32 columns of 32 rows.

KERNEL product_f32(const float* x, const float* weights, float* out, u32 rows, u32 inner, u32 stride, u32 accumulate) {
    __shared__ float x_tile[32][33], weight_tile[32][33];
    take_turn();
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_column = blockIdx.x * 32, first_row = blockIdx.y * 32;
    float sums[4] = {};
    for (u32 k = 0; k < inner; k += 32) {
        UNROLL for (u32 i = 0; i < 4; i++) {
            u32 row = warp + 8 * i;
            x_tile[row][lane] = x[(u64)min(first_row + row, rows - 1) * inner + k + lane];
            weight_tile[row][lane] = weights[(u64)(first_column + row) * inner + k + lane];
        }
        __syncthreads();
        UNROLL for (u32 i = 0; i < 4; i++) {
            // Summing each tile by itself keeps the rounding error of long rows small.
            float sum = 0;
            UNROLL for (u32 j = 0; j < 32; j++) sum = fmaf(x_tile[warp + 8 * i][j], weight_tile[lane][j], sum);
            sums[i] += sum;
        }
        __syncthreads();
    }
    UNROLL for (u32 i = 0; i < 4; i++) {
        u32 row = first_row + warp + 8 * i;
        float* result = out + (u64)row * stride + first_column + lane;
        if (row < rows) *result = accumulate ? sums[i] + *result : sums[i];
    }
}
