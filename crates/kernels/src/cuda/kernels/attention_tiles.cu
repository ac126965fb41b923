// What the attention kernels share: a block's place in the batch, and the softmax.
//
// Tiles are grouped by their absolute index into partitions, and those into segments: several in an early partition, and
// one in a late one. Each segment has an online softmax of its own. Segments are folded into their partition, and
// partitions into the result, first to last. A block that takes all of a line's tiles folds them itself; blocks that take a
// segment or a partition each leave partial results, which `merge` folds with the same arithmetic. A tile that a line does
// not see changes none of its bits, so it does not matter which other lines share the block.
//
// Each warp holds 16 lines, as the fragments of `mma`: element `i` of a thread's fragment is of its line `i / 2 % 2`.

// The kernels for wide heads have no registers to spare for partitions. There, each segment is one.
constexpr bool JOINS_SEGMENTS = HEAD_DIM <= MAX_PARTITIONED_HEAD_DIM;

// A partial result is HEAD_DIM sums, and then its totals. Of every 16 sums, the four that a lane holds lie together.
// Stores that do not fill whole sectors of memory are slow, so each of a line's four lanes stores the totals.
constexpr u32 PARTIAL = HEAD_DIM + 16;

struct alignas(16) PartialTotals {
    float best, weight;
    u32 starts_partition, padding;
};

DEVICE float power_of_two(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// What scores are measured from. Before any key is seen, that must not be infinite.
DEVICE float origin_of(float best) { return best == -INFINITY ? 0.0f : best; }

// The factors that bring a result and its next segment to one origin.
struct Fold {
    float fade, share;

    static DEVICE Fold of(float& best, float segment_best) {
        const float earlier = best;
        best = fmaxf(best, segment_best);
        return {power_of_two(earlier - origin_of(best)), power_of_two(segment_best - origin_of(best))};
    }
    DEVICE float operator()(float result, float segment) const { return fmaf(segment, share, result * fade); }
};

// What turns a line's sums into its output. Its sink is folded in last, as a segment with no value.
DEVICE float reciprocal_of(float best, float weight, float sink) {
    if (sink == -INFINITY) return 1.0f / weight;
    const Fold fold = Fold::of(best, sink);
    return fold.fade / fold(weight, 1.0f);
}

// Adding zero drops the sign of a zero, which an unseen segment could flip.
DEVICE float normalized(float sum, float reciprocal) { return fmaf(sum, reciprocal, 0.0f); }

// The best of a tile's scores on one of a thread's two lines.
DEVICE float top_score(const float (&scores)[32], u32 line) {
    const float* s = scores + 2 * line;
    float tops[2] = {s[0], s[1]};
    UNROLL for (u32 i = 4; i < 32; i += 4) tops[0] = fmaxf(tops[0], s[i]), tops[1] = fmaxf(tops[1], s[i + 1]);
    float top = fmaxf(tops[0], tops[1]);
    top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 1));
    return fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, 2));
}

// The denominators of a softmax in progress on a thread's two lines.
struct Totals {
    float best[2] = {-INFINITY, -INFINITY}, weight[2] = {};

    // Turns a tile's scores into the weights of its values, and gives the factors by which the sums must fade.
    DEVICE void weigh(float (&scores)[32], float scale, float (&fades)[2]) {
        UNROLL for (u32 line = 0; line < 2; line++) {
            float* s = scores + 2 * line;
            float added[2] = {};
            const float top = fmaxf(best[line], top_score(scores, line) * scale);
            const float origin = origin_of(top);
            fades[line] = power_of_two(best[line] - origin);
            best[line] = top;
            UNROLL for (u32 j = 0; j < 16; j++) {
                float& score = s[j / 2 * 4 + j % 2];
                score = power_of_two(fmaf(score, scale, -origin));
                added[j % 2] = j < 2 ? score : added[j % 2] + score;
            }
            weight[line] = fmaf(weight[line], fades[line], added[0] + added[1]);
        }
    }

    // Takes over all of a segment but its sums. Its weight is spread over a line's four threads; a result's is whole.
    DEVICE void begin_fold(Totals& segment, Fold (&folds)[2]) {
        UNROLL for (u32 line = 0; line < 2; line++) {
            float whole = segment.weight[line];
            whole += __shfl_xor_sync(WHOLE_WARP, whole, 1);
            whole += __shfl_xor_sync(WHOLE_WARP, whole, 2);
            folds[line] = Fold::of(best[line], segment.best[line]);
            weight[line] = folds[line](weight[line], whole);
            segment.best[line] = -INFINITY, segment.weight[line] = 0;
        }
    }
};

// The same, with the sums of WIDTH dimensions.
template <u32 WIDTH> struct Softmax : Totals {
    float sums[WIDTH / 2] = {};

    DEVICE void fade(const float (&fades)[2]) {
        UNROLL for (u32 i = 0; i < WIDTH / 2; i++) sums[i] *= fades[i / 2 % 2];
    }

    DEVICE void finish_fold(Softmax& segment, const Fold (&folds)[2]) {
        UNROLL for (u32 i = 0; i < WIDTH / 2; i++) sums[i] = folds[i / 2 % 2](sums[i], segment.sums[i]), segment.sums[i] = 0;
    }

    DEVICE void fold(Softmax& segment) {
        Fold folds[2];
        begin_fold(segment, folds);
        finish_fold(segment, folds);
    }
};

// The sums of the segments so far, in memory, where they leave the registers to those of the next. In shared memory,
// the sums of THREADS threads are interleaved.
template <u32 WIDTH, u32 THREADS = 1> struct ParkedSums {
    float4* fours;
    bool is_empty = true;

    DEVICE void fold_into(float (&sums)[WIDTH / 2], const Fold (&folds)[2]) const {
        UNROLL for (u32 i = 0; i < WIDTH / 8; i++) {
            const float4 parked = is_empty ? float4{} : fours[i * THREADS];
            float* s = sums + 4 * i;
            s[0] = folds[0](parked.x, s[0]), s[1] = folds[0](parked.y, s[1]), s[2] = folds[1](parked.z, s[2]), s[3] = folds[1](parked.w, s[3]);
        }
    }

    DEVICE void take(float (&sums)[WIDTH / 2]) {
        UNROLL for (u32 i = 0; i < WIDTH / 8; i++) fours[i * THREADS] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
        UNROLL for (u32 i = 0; i < WIDTH / 2; i++) sums[i] = 0;
        is_empty = false;
    }
};

// The result of the partitions before the one in progress.
template <u32 THREADS> struct EarlierPartitions {
    ParkedSums<HEAD_DIM, THREADS> parked;
    Totals totals;

    // Takes over a result, and leaves an empty one.
    DEVICE void park(Totals& result, float (&sums)[HEAD_DIM / 2]) {
        totals = result, result = {};
        parked.take(sums);
    }

    // Gives it back, with the partition that has followed folded in.
    DEVICE void unpark(Totals& partition, float (&sums)[HEAD_DIM / 2]) {
        if (parked.is_empty) return;
        Totals result = totals;
        Fold folds[2];
        UNROLL for (u32 line = 0; line < 2; line++) {
            folds[line] = Fold::of(result.best[line], partition.best[line]);
            result.weight[line] = folds[line](result.weight[line], partition.weight[line]);
        }
        partition = result;
        parked.fold_into(sums, folds);
        parked.is_empty = true;
    }
};

// Rounds a tile's weights, and lays them out as the left operands of four products.
DEVICE void narrow_weights(const float (&wide)[32], u32 (&weights)[4][4]) {
    UNROLL for (u32 i = 0; i < 16; i++) weights[i / 4][i % 4] = narrow_pair(wide[2 * i], wide[2 * i + 1]);
}

// One work and one KV head. It reads `count` tiles: `packed_count` of the packed prefix, then those of the page table.
struct Block {
    const Attention& attention;
    const Work work;
    const u32 kv_head;
    // The first of this warp's lines.
    const u32 warp_line;
    uint2 packed, seen[2];
    u32 packed_count, paged_begin, count;

    DEVICE Block(const Attention& attention, u32 kv_head, u32 warp_line, u32 index = blockIdx.y)
        : attention(attention), work(attention.works[index]), kv_head(kv_head), warp_line(warp_line) {
        auto seen_by = [&](u32 line) { return attention.visible(row_of(line).slot, row_of(line).length); };
        packed = work.packed ? work.packed[attention.pool.layer * attention.pool.kv_heads + kv_head] : uint2{};
        const u32 packed_end = min(work.packed_end, (packed.y + 63) / 64);
        // Shared rows are in no order, and all of their work's pages exist.
        const u32 paged_end = is_shared() ? work.paged_end : min(work.paged_end, (seen_by(NONE).y + 63) / 64);
        packed_count = packed_end - min(packed_end, work.packed_begin);
        // Pages behind the first line's window need not exist.
        paged_begin = is_shared() ? work.paged_begin : max(work.paged_begin, seen_by(0).x / 64);
        count = packed_count + paged_end - min(paged_end, paged_begin);
        seen[0] = seen_by(own_line(0)), seen[1] = seen_by(own_line(1));
    }

    // A grid's first block is never padding, so its kernel does wait for its turn.
    static DEVICE bool is_padding(const Attention& attention) { return attention.works[blockIdx.y].lines == 0; }
    // The first of the two columns that a thread has in every eight.
    static DEVICE u32 pair() { return threadIdx.x % 4 * 2; }

    DEVICE const Divisor& group() const { return attention.pool.group; }
    DEVICE u32 own_line(u32 which) const { return warp_line + threadIdx.x % 32 / 4 + 8 * which; }
    DEVICE bool is_shared() const { return work.first_shared_row != NONE; }
    DEVICE Row row_of(u32 line) const {
        const u32 row = group().quotient(work.first_line + min(line, work.lines - 1));
        if (is_shared()) return attention.shared_rows[work.first_shared_row + row];
        return {work.first_row + row, work.first_slot + row, work.length};
    }
    DEVICE u32 partial_of(u32 line) const {
        if (!is_shared()) return work.partial + line * work.partial_step;
        const Row row = row_of(line);
        return row.partial + group().remainder(work.first_line + line) * row.partial_step + work.partial;
    }
    DEVICE u32 head_of(u32 line) const { return kv_head * group().value + group().remainder(work.first_line + line); }
    DEVICE u64 start_of(u32 line, u32 stride) const {
        return (u64)row_of(line).index * stride + head_of(line) * attention.pool.head_dim;
    }
    DEVICE float2 sinks() const { return {attention.sink(head_of(own_line(0))), attention.sink(head_of(own_line(1)))}; }

    DEVICE u32 tile(u32 i) const { return i < packed_count ? work.packed_begin + i : paged_begin + i - packed_count; }
    // How many of its first tiles this step does not write.
    DEVICE u32 settled() const { return packed_count + max(work.first_slot / 64, paged_begin) - paged_begin; }
    DEVICE bool is_early(u32 i) const { return tile(i) < attention.early_tiles; }
    DEVICE bool starts_partition(u32 i) const { return i == packed_count || tile(i) % PARTITION == 0; }
    DEVICE bool starts_segment(u32 i) const { return i == packed_count || (is_early(i) ? tile(i) % EARLY_SEGMENT : tile(i) % PARTITION) == 0; }
#if HOPPER
    // Tiles that are read only once should not push the partial results out of L2.
    DEVICE u64 policy() const { return work.is_sole_reader ? EVICT_FIRST : EVICT_NORMALLY; }
#endif
    // Feeders read a tile's page id a step before they need its keys, so that nothing waits for it.
    DEVICE u32 page(u32 i) const { return packed_count <= i && i < count ? attention.tables[work.table + tile(i)] : 0; }
    DEVICE const char* keys(u32 i, u32 page) const {
        if (i >= packed_count) return attention.pool.keys(page, kv_head);
        return (const char*)work.packed + ((u64)packed.x + tile(i)) * 2 * STORED_TILE_BYTES;
    }

    // The left operands of STEPS products, of 16 dimensions each.
    template <u32 STEPS> DEVICE void load_queries(u32 (&queries)[STEPS][4], u32 first_dimension = 0) const {
        auto query = [&](u32 line) { return line < work.lines ? attention.qkv + start_of(line, attention.stride) : nullptr; };
        const float* const starts[2] = {query(own_line(0)), query(own_line(1))};
        UNROLL for (u32 k = 0; k < STEPS; k++) load_query_step(queries[k], starts, first_dimension + 16 * k, attention.pool.head_dim);
    }

    DEVICE void hide_unseen(float (&scores)[32], u32 i) const {
        const u32 first = 64 * tile(i);
        const uint2 ranges[2] = {i < packed_count ? uint2{0, packed.y} : seen[0], i < packed_count ? uint2{0, packed.y} : seen[1]};
        if (__all_sync(WHOLE_WARP, max(ranges[0].x, ranges[1].x) <= first && first + 64 <= min(ranges[0].y, ranges[1].y))) return;
        UNROLL for (u32 j = 0; j < 32; j++) {
            const uint2 range = ranges[j / 2 % 2];
            if (first + j / 4 * 8 + pair() + j % 2 - range.x >= range.y - range.x) scores[j] = -INFINITY;
        }
    }

    // For one of a thread's lines, whose window may begin anywhere in the pages. The block may have found no tile at all.
    DEVICE bool work_starts_partition(u32 which) const {
        if (!JOINS_SEGMENTS) return true;
        if (work.packed_end) return work.packed_begin % PARTITION == 0;
        return work.paged_begin % PARTITION == 0 || 64 * work.paged_begin <= seen[which].x;
    }

    // The sums are those of RUN dimensions in every PERIOD, from `first_dimension` on.
    template <u32 RUN = HEAD_DIM, u32 PERIOD = RUN, u32 WIDTH>
    DEVICE void store_partial(const Softmax<WIDTH>& result, u32 first_dimension) const {
        UNROLL for (u32 which = 0; which < 2; which++) {
            const u32 line = own_line(which);
            const float* sums = result.sums + 2 * which;
            if (line >= work.lines) continue;
            float* to = attention.partials + ((u64)partial_of(line) * attention.pool.kv_heads + kv_head) * PARTIAL;
            UNROLL for (u32 d = 0; d < WIDTH; d += 16) {
                const float* s = sums + d / 2;
                *(float4*)(to + first_dimension + 2 * pair() + d / RUN * PERIOD + d % RUN) = {s[0], s[1], s[4], s[5]};
            }
            const PartialTotals totals = {result.best[which], result.weight[which], work_starts_partition(which)};
            if (first_dimension == 0) *(PartialTotals*)(to + HEAD_DIM + 2 * pair()) = totals;
        }
    }

    template <u32 RUN = HEAD_DIM, u32 PERIOD = RUN, u32 WIDTH>
    DEVICE void store(const Softmax<WIDTH>& result, u32 first_dimension, float2 sinks) const {
        if (work.partial != NONE) return store_partial<RUN, PERIOD>(result, first_dimension);
        auto offset = [](u32 n) { return 8 * n / RUN * PERIOD + 8 * n % RUN; };
        UNROLL for (u32 which = 0; which < 2; which++) {
            const u32 line = own_line(which), first = first_dimension + pair();
            const float* sums = result.sums + 2 * which;
            if (line >= work.lines) continue;
            Element* to = attention.out + start_of(line, attention.out_stride);
            const float reciprocal = reciprocal_of(result.best[which], result.weight[which], which ? sinks.y : sinks.x);
            auto rounded = [&](u32 n) { return narrow_pair(normalized(sums[4 * n], reciprocal), normalized(sums[4 * n + 1], reciprocal)); };
            if (attention.pool.head_dim == HEAD_DIM) {
                // Neighbouring lanes swap a pair, so that each store fills whole sectors of memory.
                const u32 odd = threadIdx.x % 2, lanes_of_line = 15 << (threadIdx.x & 28);
                UNROLL for (u32 n = 0; n < WIDTH / 8; n += 2) {
                    const u32 a = rounded(n), b = rounded(n + 1), other = __shfl_xor_sync(lanes_of_line, odd ? a : b, 1);
                    *(uint2*)(to + first + 6 * odd + offset(n)) = odd ? uint2{other, b} : uint2{a, other};
                }
            } else {
                UNROLL for (u32 n = 0; n < WIDTH / 8; n++) {
                    if (first + offset(n) < attention.pool.head_dim) *(u32*)(to + first + offset(n)) = rounded(n);
                }
            }
        }
    }
};
