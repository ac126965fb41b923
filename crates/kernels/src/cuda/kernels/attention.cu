// Flash attention over a packed prefix and pages, with the matrix instructions of single warps.

// The address of an element that lies `dimensions` further in its tile. The two offsets must have no bit in common.
DEVICE u32 moved(u32 address, u32 dimensions) { return (address ^ dimensions % 64 * 2) + dimensions / 64 * 2 * PANEL; }

// Adds 16 dimensions' share to the scores of 2 * COUNT keys.
template <u32 COUNT> DEVICE void score_step(float (&scores)[COUNT], const u32 (&queries)[4], u32 keys, u32 first_dimension) {
    const u32 lane = threadIdx.x % 32, address = moved(keys + 2 * tile_index(lane / 16 * 8 + lane % 8, lane & 8), first_dimension);
    UNROLL for (u32 n = 0; n < COUNT / 8; n++) {
        u32 b[4];
        load_matrices(b, address + n * 16 * 128);
        multiply_add(scores + 8 * n, queries, b[0], b[1]);
        multiply_add(scores + 8 * n + 4, queries, b[2], b[3]);
    }
}

// Adds a tile's values to the sums of WIDTH dimensions.
template <u32 WIDTH> DEVICE void add_values(float* sums, const u32 (&weights)[4][4], u32 values, u32 first_dimension) {
    const u32 lane = threadIdx.x % 32, address = moved(values + 2 * tile_index(lane % 16, lane / 16 * 8), first_dimension);
    UNROLL for (u32 k = 0; k < 4; k++) {
        UNROLL for (u32 n = 0; n < WIDTH / 16; n++) {
            u32 b[4];
            load_matrices_transposed(b, moved(address, 16 * n) + k * 16 * 128);
            multiply_add(sums + 8 * n, weights[k], b[0], b[1]);
            multiply_add(sums + 8 * n + 4, weights[k], b[2], b[3]);
        }
    }
}

DEVICE void score_keys(float (&scores)[32], const u32 (&queries)[HEAD_DIM / 16][4], u32 keys) {
    UNROLL for (u32 k = 0; k < HEAD_DIM / 16; k++) score_step(scores, queries[k], keys, 16 * k);
}

#if HEAD_DIM <= 128

// Takes 64 lines with 128 threads, or 128 with 256.
KERNEL __launch_bounds__(256) attend(const __grid_constant__ Attention attention) {
    __shared__ u64 barriers[2 * MAX_STAGES];
    admit_next_kernel();
    if (Block::is_padding(attention)) return;
    const Block block(attention, blockIdx.x, threadIdx.x / 32 * 16);
    // The last thread's warp is the likeliest to have no lines.
    const bool feeds = !HOPPER || threadIdx.x == blockDim.x - 1, has_lines = block.warp_line < block.work.lines;
    const u32 stages = attention.stages;
    Ring ring = {shared_address(barriers), stages};
    TileFeeder feeder = {block, ring};
    ring.prepare(HOPPER ? 1 : blockDim.x, blockDim.x);
    if (feeds) feeder.feed_until(min(stages, block.settled()));
    await_earlier_kernels();

    if (feeds) feeder.feed_until(stages);
    u32 queries[HEAD_DIM / 16][4];
    block.load_queries(queries);
    Softmax<HEAD_DIM> result, segment;
    for (u32 i = 0; i < block.count; i++, ring.advance()) {
        if (feeds) feeder.feed_until(i + stages);
        ring.await_full();
        __syncwarp();
        if (has_lines) {
            float scores[32] = {}, fades[2];
            u32 weights[4][4];
            score_keys(scores, queries, TileFeeder::keys_in(ring.stage));
            block.hide_unseen(scores, i);
            segment.weigh(scores, attention.scale, fades);
            segment.fade(fades);
            narrow_weights(scores, weights);
            add_values<HEAD_DIM>(segment.sums, weights, TileFeeder::values_in(ring.stage), 0);
        }
        ring.release();
        if (has_lines && (i + 1 == block.count || block.starts_segment(i + 1))) result.fold(segment);
    }
    block.store(result, 0, block.sinks());
}

#endif

// A line whose segments were computed apart. Mirrors `Merge` in schedule.rs.
struct Merge {
    u32 row, head, partial, segments;
};

KERNEL __launch_bounds__(HEAD_DIM) merge(const __grid_constant__ Attention attention, const Merge* merges) {
    constexpr u32 AT_ONCE = 16;
    const Merge line = merges[blockIdx.x];
    const u32 head = blockIdx.y * attention.pool.group.value + line.head, head_dim = attention.pool.head_dim;
    const float sink = attention.sink(head);
    take_turn();
    if (line.segments == 0 || threadIdx.x >= head_dim) return;
    float best = -INFINITY, weight = 0, sum = 0;
    for (u32 first = 0; first < line.segments; first += AT_ONCE) {
        float2 softmaxes[AT_ONCE];
        float sums[AT_ONCE];
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            const float* partial = attention.partials + ((u64)(line.partial + first + i) * gridDim.y + blockIdx.y) * PARTIAL;
            bool present = first + i < line.segments;
            softmaxes[i] = present ? *(const float2*)(partial + HEAD_DIM) : float2{-INFINITY, 0};
            sums[i] = present ? partial[threadIdx.x] : 0;
        }
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            if (i % 4 == 0 && first + i >= line.segments) break;
            const Fold fold = Fold::of(best, softmaxes[i].x);
            weight = fold(weight, softmaxes[i].y);
            sum = fold(sum, sums[i]);
        }
    }
    Element* row = attention.out + (u64)line.row * attention.out_stride;
    row[head * head_dim + threadIdx.x] = narrow(normalized(sum, reciprocal_of(best, weight, sink)));
}
