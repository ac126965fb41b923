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
    // An offset that the compiler cannot know to be zero keeps these arrays out of registers.
    float4 local[2][HEAD_DIM / 8];
    ParkedSums<HEAD_DIM> parked = {local[0] + blockIdx.z};
    EarlierPartitions<1> earlier = {{local[1] + blockIdx.z}};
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
            const bool is_last = i + 1 == block.count, ends_partition = is_last || block.starts_partition(i + 1);
            if (ends_partition) earlier.unpark(result, segment.sums), parked.is_empty = true;
            else parked.take(segment.sums);
            if (ends_partition && !is_last) earlier.park(result, segment.sums);
        }
    }
    (Totals&)segment = result;
    block.store(segment, 0, block.sinks());
}

#endif
