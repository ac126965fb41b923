// Flash attention over a packed prefix and pages, with the matrix instructions of single warps.

#if HEAD_DIM <= 128

// Each warp takes 16 lines.
KERNEL __launch_bounds__(256) attend(const __grid_constant__ Attention attention) {
    __shared__ u64 barriers[2 * MAX_STAGES];
    admit_next_kernel();
    if (Block::is_padding(attention)) return;
    const Block block(attention, blockIdx.x, threadIdx.x / 32 * 16);
    // The last warp is the likeliest to have no lines.
    const bool feeds = !HOPPER || from_first_lane(threadIdx.x) == blockDim.x - 32, has_lines = block.warp_line < block.work.lines;
    const u32 stages = attention.stages;
    Ring ring = {shared_address(barriers), stages};
    WarpFeeder feeder = {block, ring};
    ring.prepare(HOPPER ? 1 : blockDim.x, blockDim.x);
    if (feeds) feeder.feed_until(min(stages, block.settled()));
    await_earlier_kernels();

    if (feeds) feeder.feed_until(stages);
    u32 queries[HEAD_DIM / 16][4];
    block.load_queries(queries);
    // An offset that the compiler cannot know to be zero keeps this array out of registers.
    float4 local[HEAD_DIM / 8];
    ParkedSums<HEAD_DIM> parked = {local + blockIdx.z};
    Totals result;
    Softmax<HEAD_DIM> segment;
    for (u32 i = 0; i < block.count; i++, ring.advance()) {
        if (feeds) feeder.feed_until(i + stages);
        ring.await_full();
        __syncwarp();
        if (has_lines) {
            float scores[32] = {}, fades[2];
            u32 weights[4][4];
            score_keys(scores, queries, WarpFeeder::keys_in(ring.stage));
            block.hide_unseen(scores, i);
            segment.weigh(scores, attention.scale, fades);
            segment.fade(fades);
            narrow_weights(scores, weights);
            add_values<HEAD_DIM>(segment.sums, weights, WarpFeeder::values_in(ring.stage), 0);
        }
        ring.release();
        if (has_lines && (i + 1 == block.count || block.starts_segment(i + 1))) {
            Fold folds[2];
            result.begin_fold(segment, folds);
            parked.fold_into(segment.sums, folds);
            if (i + 1 < block.count) parked.take(segment.sums);
        }
    }
    (Totals&)segment = result;
    block.store(segment, 0, block.sinks());
}

#endif

// A line whose segments were computed apart. Mirrors `Merge` in schedule/work.rs.
struct Merge {
    u32 row, head, partial, segments;
};

// A warp takes a line of one KV head, and each lane four dimensions of every slice.
KERNEL __launch_bounds__(32) merge(const __grid_constant__ Attention attention, const Merge* merges) {
    constexpr u32 SLICES = HEAD_DIM / SLICE, AT_ONCE = 32 / SLICES;
    const Merge line = merges[blockIdx.x];
    const u32 head = blockIdx.y * attention.pool.group.value + line.head, head_dim = attention.pool.head_dim;
    const u32 lane = threadIdx.x, own = 4 * lane % SLICE;
    const float sink = attention.sink(head);
    take_turn();
    if (line.segments == 0) return;
    float best = -INFINITY, weight = 0;
    float4 sums[SLICES] = {};
    for (u32 first = 0; first < line.segments; first += AT_ONCE) {
        const u32 count = min(line.segments - first, AT_ONCE), stride = gridDim.y * PARTIAL;
        const float* partials = attention.partials + (u64)(line.partial + first) * stride + blockIdx.y * PARTIAL;
        const float2 totals = lane < count ? *(const float2*)(partials + lane * stride + HEAD_DIM) : float2{-INFINITY, 0};
        float4 parts[AT_ONCE][SLICES];
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            UNROLL for (u32 slice = 0; slice < SLICES; slice++) {
                parts[i][slice] = i < count ? *(const float4*)(partials + i * stride + slice * SLICE + own) : float4{};
            }
        }
        // Each lane works out the fold of one segment, from the best score of those before it.
        const float before = __shfl_up_sync(WHOLE_WARP, totals.x, 1);
        float own_best = lane ? before : best;
        UNROLL for (u32 distance = 1; distance < 32; distance *= 2) own_best = fmaxf(own_best, __shfl_up_sync(WHOLE_WARP, own_best, distance));
        const Fold own_fold = Fold::of(own_best, totals.x);
        best = __shfl_sync(WHOLE_WARP, own_best, 31);
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            if (i % 8 == 0 && i >= count) break;
            const Fold fold = {__shfl_sync(WHOLE_WARP, own_fold.fade, i), __shfl_sync(WHOLE_WARP, own_fold.share, i)};
            weight = fold(weight, __shfl_sync(WHOLE_WARP, totals.y, i));
            UNROLL for (u32 slice = 0; slice < SLICES; slice++) {
                const float4 sum = sums[slice], part = parts[i][slice];
                sums[slice] = {fold(sum.x, part.x), fold(sum.y, part.y), fold(sum.z, part.z), fold(sum.w, part.w)};
            }
        }
    }
    const float reciprocal = reciprocal_of(best, weight, sink);
    Element* out = attention.out + (u64)line.row * attention.out_stride + head * head_dim;
    auto store_pair = [&](u32 dimension, float low, float high) {
        if (4 * lane < SLICE && dimension < head_dim) *(u32*)(out + dimension) = narrow_pair(normalized(low, reciprocal), normalized(high, reciprocal));
    };
    UNROLL for (u32 slice = 0; slice < SLICES; slice++) {
        const u32 dimension = slice * SLICE + lane / 4 * 16 + Block::pair();
        store_pair(dimension, sums[slice].x, sums[slice].y);
        store_pair(dimension + 8, sums[slice].z, sums[slice].w);
    }
}
