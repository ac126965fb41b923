// Attention where only its latency counts: few works, each of at most 16 lines and four tiles.
//
// Each warp scores one tile, and then adds a quarter of every tile's values. The best score before a tile is a maximum,
// which can be taken in any order, so the bits are those of one warp that goes through the tiles in turn. A block computes
// one slice of the output.
#if HOPPER && HEAD_DIM <= 256

static_assert(EARLY_SEGMENT >= BRIEF_TILES);
constexpr u32 SHARES = HEAD_DIM / SLICE, QUARTER = SLICE / BRIEF_TILES;

// What a lane has found in its warp's tile. It takes the place of that tile's keys.
struct alignas(16) Weighed {
    u32 weights[4][4];
    float fades[2], best[2], weight[2];
};

DEVICE Weighed& weighed(u32 tile) { return ((Weighed*)__cvta_shared_to_generic(TileFeeder<>::keys_in(tile)))[threadIdx.x % 32]; }

KERNEL __launch_bounds__(32 * BRIEF_TILES) attend_briefly(const __grid_constant__ Attention attention) {
    __shared__ u64 barriers[2 * BRIEF_TILES];
    __shared__ float tops[BRIEF_TILES][16];
    admit_next_kernel();
    if (Block::is_padding(attention)) return;
    const Block block(attention, blockIdx.x / SHARES, 0);
    const u32 own = threadIdx.x / 32, first_dimension = blockIdx.x % SHARES * SLICE;
    const bool has_tile = own < block.count, feeds = has_tile && threadIdx.x % 32 == 0;
    const Ring ring = {shared_address(barriers), BRIEF_TILES, own};
    const char* keys = feeds ? block.keys(own, block.page(own)) : nullptr;
    auto feed = [&] { Copying::fill_stage(block, ring, keys, SHARES, keys + stored_bytes(HEAD_DIM + first_dimension), 1); };
    const float2 sinks = block.sinks();
    // A window's few tiles may lie in two segments. This is where the second starts. Two segments give the same
    // bits whether or not they share a partition.
    u32 second = BRIEF_TILES;
    UNROLL for (u32 i = 1; i < BRIEF_TILES; i++) second = block.starts_segment(i) ? i : second;
    ring.prepare(1, 1);
    if (feeds && own < block.settled()) feed();
    await_earlier_kernels();
    if (feeds && own >= block.settled()) feed();

    float scores[32] = {};
    if (has_tile) {
        u32 queries[HEAD_DIM / 16][4];
        block.load_queries(queries);
        ring.await_full();
        __syncwarp();
        score_keys(scores, queries, TileFeeder<>::keys_in(own));
        block.hide_unseen(scores, own);
        UNROLL for (u32 line = 0; line < 2; line++) {
            const float top = top_score(scores, line) * attention.scale;
            if (block.pair() == 0) tops[own][block.own_line(line)] = top;
        }
    }
    __syncthreads();
    if (has_tile) {
        Totals tile;
        Weighed found;
        for (u32 earlier = own < second ? 0 : second; earlier < own; earlier++) {
            UNROLL for (u32 line = 0; line < 2; line++) tile.best[line] = fmaxf(tile.best[line], tops[earlier][block.own_line(line)]);
        }
        tile.weigh(scores, attention.scale, found.fades);
        narrow_weights(scores, found.weights);
        UNROLL for (u32 line = 0; line < 2; line++) found.best[line] = tile.best[line], found.weight[line] = tile.weight[line];
        weighed(own) = found;
    }
    __syncthreads();

    Softmax<QUARTER> result, segment;
    ROLLED for (u32 i = 0; i < block.count; i++) {
        const Weighed found = weighed(i);
        if (i == second) result.fold(segment);
        UNROLL for (u32 line = 0; line < 2; line++) {
            segment.best[line] = found.best[line];
            segment.weight[line] = fmaf(segment.weight[line], found.fades[line], found.weight[line]);
        }
        segment.fade(found.fades);
        add_values<QUARTER>(segment.sums, found.weights, TileFeeder<>::values_in(i), own * QUARTER);
    }
    result.fold(segment);
    block.store(result, first_dimension + own * QUARTER, sinks);
}

#endif
