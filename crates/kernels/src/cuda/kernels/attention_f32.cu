// Attention in plain f32. A block of 16 x 16 threads takes up to 64 lines through their keys, a page at a time. A thread
// has four lines, and of those four keys' scores and four dimensions of each panel of the output.

#if !KV_Q8
DEVICE float stored_value(const char* tile, u32 slot, u32 dimension) { return ((const float*)tile)[tile_index(slot, dimension)]; }
#endif

DEVICE float4 stored_four(const char* tile, u32 slot, u32 first) {
    if (!KV_Q8) return *(const float4*)((const float*)tile + tile_index(slot, first));
    auto value = [&](u32 i) { return stored_value(tile, slot, first + i); };
    return {value(0), value(1), value(2), value(3)};
}

// Over the 16 threads that have the same lines.
template <typename Combine>
DEVICE float across_line(float x, Combine combine) {
    UNROLL for (u32 distance = 8; distance; distance /= 2) x = combine(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
    return x;
}

KERNEL __launch_bounds__(256) attend_f32(const __grid_constant__ Attention attention) {
    constexpr u32 PANELS = HEAD_DIM / 64;
    // By line: a panel of queries, later the weights. By slot: a panel of keys, later of values.
    __shared__ __align__(16) float left[64][68], right[64][68];
    const PagePoolLayer& pool = attention.pool;
    const Work work = attention.works[blockIdx.y];
    take_turn();
    if (work.lines == 0) return;
    const u32 kv_head = blockIdx.x, own_line = threadIdx.x / 16 * 4, lane = threadIdx.x % 16, head_dim = pool.head_dim;
    // Lines beyond the work's repeat its last.
    auto span_line = [&](u32 line) { return work.first_line + min(line, work.lines - 1); };
    auto head_of = [&](u32 line) { return kv_head * pool.group.value + pool.group.remainder(span_line(line)); };
    auto offset = [&](u32 line, u32 row_stride) {
        return (u64)(work.first_row + pool.group.quotient(span_line(line))) * row_stride + head_of(line) * head_dim;
    };
    auto seen_by = [&](u32 line) { return attention.visible(work.first_slot + pool.group.quotient(span_line(line)), work.length); };
    auto load_right = [&](const char* tile, u32 panel) {
        UNROLL for (u32 slot = own_line; slot < own_line + 4; slot++) {
            *(float4*)&right[slot][4 * lane] = stored_four(tile, slot, 64 * panel + 4 * lane);
        }
    };

    const float* queries[4];
    uint2 seen[4];
    float best[4], totals[4] = {}, sums[4][4 * PANELS] = {};
    UNROLL for (u32 i = 0; i < 4; i++) {
        queries[i] = attention.qkv + offset(own_line + i, attention.stride), seen[i] = seen_by(own_line + i), best[i] = -INFINITY;
    }
    const uint2 packed = work.packed ? work.packed[pool.layer * pool.kv_heads + kv_head] : uint2{};
    const u32 packed_tiles = (packed.y + 63) / 64, end_page = (seen_by(63).y + 63) / 64;
    // Pages behind the first line's window need not exist.
    const u32 first_page = seen_by(0).x / 64;

    for (u32 step = 0; step < packed_tiles + end_page - first_page; step++) {
        const bool is_packed = step < packed_tiles;
        const u32 tile = is_packed ? step : first_page + step - packed_tiles;
        const char* keys = is_packed ? (const char*)work.packed + ((u64)packed.x + tile) * 2 * STORED_TILE_BYTES
                                     : pool.keys(attention.tables[work.table + tile], kv_head);

        float scores[4][4] = {};
        for (u32 panel = 0; panel < PANELS; panel++) {
            __syncthreads();
            load_right(keys, panel);
            UNROLL for (u32 i = 0; i < 4; i++) {
                UNROLL for (u32 d = lane; d < 64; d += 16) {
                    left[own_line + i][d] = 64 * panel + d < head_dim ? queries[i][64 * panel + d] : 0.0f;
                }
            }
            __syncthreads();
            _Pragma("unroll 4") for (u32 d = 0; d < 64; d += 4) {
                float4 q[4];
                UNROLL for (u32 i = 0; i < 4; i++) q[i] = *(const float4*)&left[own_line + i][d];
                UNROLL for (u32 j = 0; j < 4; j++) {
                    const float4 k = *(const float4*)&right[16 * j + lane][d];
                    UNROLL for (u32 i = 0; i < 4; i++) {
                        scores[i][j] = fmaf(q[i].w, k.w, fmaf(q[i].z, k.z, fmaf(q[i].y, k.y, fmaf(q[i].x, k.x, scores[i][j]))));
                    }
                }
            }
        }

        // A tile that a line does not see has weights of 0 and a fade of 1, and changes none of its bits.
        __syncthreads();
        UNROLL for (u32 i = 0; i < 4; i++) {
            const uint2 range = is_packed ? uint2{0, packed.y} : seen[i];
            float highest = best[i], total = 0;
            UNROLL for (u32 j = 0; j < 4; j++) {
                const u32 slot = 64 * tile + 16 * j + lane;
                scores[i][j] = range.x <= slot && slot < range.y ? scores[i][j] * attention.scale : -INFINITY;
                highest = fmaxf(highest, scores[i][j]);
            }
            highest = across_line(highest, [](float a, float b) { return fmaxf(a, b); });
            const float origin = highest == -INFINITY ? 0 : highest, fade = exp2f(best[i] - origin);
            UNROLL for (u32 j = 0; j < 4; j++) total += left[own_line + i][16 * j + lane] = exp2f(scores[i][j] - origin);
            best[i] = highest;
            totals[i] = fmaf(totals[i], fade, across_line(total, [](float a, float b) { return a + b; }));
            UNROLL for (u32 d = 0; d < 4 * PANELS; d++) sums[i][d] *= fade;
        }

        UNROLL for (u32 panel = 0; panel < PANELS; panel++) {
            if (panel > 0) __syncthreads();
            load_right(keys + STORED_TILE_BYTES, panel);
            __syncthreads();
            _Pragma("unroll 4") for (u32 slot = 0; slot < 64; slot += 4) {
                float4 v[4];
                UNROLL for (u32 j = 0; j < 4; j++) v[j] = *(const float4*)&right[slot + j][4 * lane];
                UNROLL for (u32 i = 0; i < 4; i++) {
                    const float4 w = *(const float4*)&left[own_line + i][slot];
                    const float weights[4] = {w.x, w.y, w.z, w.w};
                    float* sum = sums[i] + 4 * panel;
                    UNROLL for (u32 j = 0; j < 4; j++) {
                        sum[0] = fmaf(weights[j], v[j].x, sum[0]), sum[1] = fmaf(weights[j], v[j].y, sum[1]);
                        sum[2] = fmaf(weights[j], v[j].z, sum[2]), sum[3] = fmaf(weights[j], v[j].w, sum[3]);
                    }
                }
            }
        }
    }

    UNROLL for (u32 i = 0; i < 4; i++) {
        // A sink far above the scores makes the total infinite, and the output rightly zero.
        const float total = totals[i] + exp2f(attention.sink(head_of(own_line + i)) - best[i]);
        UNROLL for (u32 d = 0; d < 4 * PANELS; d++) {
            const u32 dimension = d / 4 * 64 + 4 * lane + d % 4;
            if (own_line + i >= work.lines || dimension >= head_dim) continue;
            attention.out[offset(own_line + i, attention.out_stride) + dimension] = sums[i][d] / total + 0.0f;
        }
    }
}
