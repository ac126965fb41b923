// Attention in plain f32. One warp takes one line through all its keys, 32 slots at a time.

KERNEL attend_f32(POOL_PARAMETERS, const Work* works, const u32* tables, const float* qkv, u32 stride, u32 behind, u32 ahead,
                  float scale, float* out, u32 out_stride) {
    const Pool pool = POOL;
    const Work work = works[blockIdx.y];
    const u32 lane = threadIdx.x, kv_head = blockIdx.x, line = work.first_line + blockIdx.z;
    take_turn();
    if (blockIdx.z >= work.lines) return;
    const u64 row = work.first_row + line / pool.group();
    const u32 column = (kv_head * pool.group() + line % pool.group()) * head_dim;
    const float* query = qkv + row * stride + column;

    float best = -INFINITY, total = 0, sums[HEAD_DIM / 32] = {};
    auto visit = [&](const float* keys, u32 first, uint2 seen) {
        float score = 0;
        for (u32 d = 0; d < head_dim; d++) score = fmaf(query[d], keys[tile_index(first % 64 + lane, d)], score);
        score = seen.x <= first + lane && first + lane < seen.y ? score * scale : -INFINITY;
        float new_best = fmaxf(best, score);
        for (u32 distance = 16; distance; distance /= 2) new_best = fmaxf(new_best, __shfl_xor_sync(WHOLE_WARP, new_best, distance));
        float origin = new_best == -INFINITY ? 0 : new_best, fade = exp2f(best - origin), weight = exp2f(score - origin);
        best = new_best;
        total = fmaf(total, fade, warp_sum(weight));
        UNROLL for (u32 i = 0; i < HEAD_DIM / 32; i++) sums[i] *= fade;
        for (u32 slot = 0; slot < 32; slot++) {
            float share = __shfl_sync(WHOLE_WARP, weight, slot);
            UNROLL for (u32 i = 0; i < HEAD_DIM / 32; i++) {
                sums[i] = fmaf(share, keys[TILE + tile_index(first % 64 + slot, 32 * i + lane)], sums[i]);
            }
        }
    };

    uint2 packed = work.packed ? work.packed[layer * kv_heads + kv_head] : uint2{};
    for (u32 first = 0; first < packed.y; first += 32) {
        visit((const float*)work.packed + ((u64)packed.x + first / 64) * 2 * TILE, first, {0, packed.y});
    }
    uint2 seen = visible(work.first_slot + line / pool.group(), work.length, behind, ahead);
    for (u32 first = seen.x / 32 * 32; first < seen.y; first += 32) {
        visit(pool.keys(tables[work.table + first / 64], kv_head), first, seen);
    }
    UNROLL for (u32 i = 0; i < HEAD_DIM / 32; i++) {
        if (32 * i + lane < head_dim) out[row * out_stride + column + 32 * i + lane] = sums[i] / total + 0.0f;
    }
}
