// The weights that a probe's rows give to its keys; see probe.rs. A warp takes 16 lines, and sweeps the keys twice:
// once for each line's softmax total, and once for the probabilities.

// Mirrors `DeviceProbe` in probe.rs.
struct Probe {
    u32 first_row, first_slot, lines, table;
    u32 scored_begin, scored_end, tail;
    float units;
};

// A warp's 16 lines. Lane `l` has lines `l / 4` and `l / 4 + 8`, and of each 8 keys the one at `l % 4 * 2` and the next.
struct Lines {
    // Null past the probe's last line.
    const float* queries[2];
    u32 head_dim;

#if defined(FORMAT_F32)
    DEVICE void prepare() {}

    DEVICE void score(const char* keys, float (&scores)[8][4]) const {
        UNROLL for (u32 i = 0; i < 32; i++) {
            const float* query = queries[i % 4 / 2];
            const u32 slot = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
            float sum = 0;
            for (u32 d = 0; query && d < head_dim; d++) sum = fmaf(query[d], stored_value(keys, slot, d), sum);
            scores[i / 4][i % 4] = sum;
        }
    }
#else
    u32 fragments[HEAD_DIM / 16][4];

    DEVICE void prepare() {
        UNROLL for (u32 k = 0; k < HEAD_DIM / 16; k++) load_query_step(fragments[k], queries, 16 * k, head_dim);
    }

    // The whole block calls this together.
    DEVICE void score(const char* keys, float (&scores)[8][4]) const {
        // As many dimensions as static shared memory holds.
        constexpr u32 WIDTH = HEAD_DIM < 256 ? HEAD_DIM : 256;
        __shared__ __align__(128) uint4 tile[8 * WIDTH];
        const u32 lane = threadIdx.x % 32;
        UNROLL for (u32 i = 0; i < 32; i++) scores[i / 4][i % 4] = 0;
        UNROLL for (u32 first = 0; first < HEAD_DIM; first += WIDTH) {
            __syncthreads();
#if KV_Q8
            for (u32 d = 0; d < WIDTH; d += SLICE) SliceWidener<32 * ROTATING_WARPS>(keys + stored_bytes(first + d)).write(shared_address(tile + 8 * d));
#else
            for (u32 i = threadIdx.x; i < 8 * WIDTH; i += blockDim.x) tile[i] = ((const uint4*)keys)[8 * first + i];
#endif
            __syncthreads();
            UNROLL for (u32 eighth = 0; eighth < 8; eighth++) {
                UNROLL for (u32 pair = 0; pair < WIDTH / 32; pair++) {
                    u32 m[4];
                    load_matrices(m, shared_address(tile) + 2 * tile_index(8 * eighth + lane % 8, 32 * pair + lane / 8 * 8));
                    multiply_add(scores[eighth], fragments[first / 16 + 2 * pair], m[0], m[1]);
                    multiply_add(scores[eighth], fragments[first / 16 + 2 * pair + 1], m[2], m[3]);
                }
            }
        }
    }
#endif
};

// Adds to `out`, which has a weight for each KV head and scored slot.
KERNEL __launch_bounds__(256)
    weigh_keys(const PagePoolLayer pool, Probe probe, const u32* tables, const float* qkv, u32 stride, float scale,
               u64* out) {
    const u32 lane = threadIdx.x % 32, kv_head = blockIdx.y, block_lines = blockDim.x / 2, group = pool.group.value;
    take_turn();
    Lines lines;
    lines.head_dim = pool.head_dim;
    // A line sees the slots before its end.
    u32 ends[2];
    UNROLL for (u32 half = 0; half < 2; half++) {
        const u32 line = blockIdx.x * block_lines + threadIdx.x / 32 * 16 + half * 8 + lane / 4;
        const float* query = qkv + (u64)(probe.first_row + line / group) * stride + (kv_head * group + line % group) * pool.head_dim;
        lines.queries[half] = line < probe.lines ? query : nullptr;
        ends[half] = line < probe.lines ? probe.first_slot + line / group + 1 : 0;
    }
    lines.prepare();
    const u32 last_line = min(probe.lines, (blockIdx.x + 1) * block_lines) - 1;
    const u32 depths = (probe.first_slot + last_line / group) / 64 + 1;

    float scores[8][4];
    auto score = [&](u32 depth) {
        lines.score(pool.keys(tables[probe.table + depth], kv_head), scores);
        UNROLL for (u32 i = 0; i < 32; i++) {
            const bool seen = depth * 64 + i / 4 * 8 + lane % 4 * 2 + i % 2 < ends[i % 4 / 2];
            scores[i / 4][i % 4] = seen ? scores[i / 4][i % 4] * scale : -INFINITY;
        }
    };

    // Finite, so that subtracting it never gives infinity less infinity.
    float best[2] = {-3e38f, -3e38f}, total[2] = {};
    for (u32 depth = 0; depth < depths; depth++) {
        if (depth > 0 && depth < probe.tail && (depth < probe.scored_begin || depth >= probe.scored_end)) continue;
        score(depth);
        UNROLL for (u32 half = 0; half < 2; half++) {
            float new_best = best[half];
            UNROLL for (u32 i = 0; i < 16; i++) new_best = fmaxf(new_best, scores[i / 2][2 * half + i % 2]);
            total[half] *= exp2f(best[half] - new_best);
            best[half] = new_best;
            UNROLL for (u32 i = 0; i < 16; i++) total[half] += exp2f(scores[i / 2][2 * half + i % 2] - new_best);
        }
    }
    float log_totals[2];
    UNROLL for (u32 half = 0; half < 2; half++) {
        float line_best = best[half];
        UNROLL for (u32 distance = 1; distance < 4; distance *= 2) line_best = fmaxf(line_best, __shfl_xor_sync(WHOLE_WARP, line_best, distance));
        float line_total = total[half] * exp2f(best[half] - line_best);
        UNROLL for (u32 distance = 1; distance < 4; distance *= 2) line_total += __shfl_xor_sync(WHOLE_WARP, line_total, distance);
        log_totals[half] = ends[half] ? line_best + log2f(line_total) : 0;
    }

    for (u32 depth = probe.scored_begin; depth < min(depths, probe.scored_end); depth++) {
        score(depth);
        u64* weights = out + ((u64)kv_head * (probe.scored_end - probe.scored_begin) + depth - probe.scored_begin) * 64;
        UNROLL for (u32 i = 0; i < 16; i++) {
            const float upper = scores[i / 2][i % 2] - log_totals[0], lower = scores[i / 2][2 + i % 2] - log_totals[1];
            u32 sum = (u32)(exp2f(upper) * probe.units) + (u32)(exp2f(lower) * probe.units);
            UNROLL for (u32 distance = 4; distance < 32; distance *= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
            if (lane < 4) atomicAdd(weights + i / 2 * 8 + lane * 2 + i % 2, (u64)sum);
        }
    }
}
