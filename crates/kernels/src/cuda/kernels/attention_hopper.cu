// Attention on many lines with Hopper's asynchronous matrix instructions, which round as those of single warps do.
// While one tile's values are added, the next tile's scores go through the softmax.
#if HOPPER

#if KV_Q8
typedef Widening Filling;
constexpr u32 FILLERS = 4, FEEDER_REGISTERS = 56;
#else
typedef Copying Filling;
constexpr u32 FILLERS = 1, FEEDER_REGISTERS = 40;
#endif

// sums (64 x 64) += a (64 x 16) b (16 x 64), on four warps.
#define PTX_PRODUCT                                                                          \
    PTX_WGMMA(64) "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"   \
    " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "

// The queries lie in shared memory: NVRTC 13.0 overwrites a register operand that lives on through the loop.
template <u32 WIDTH> DEVICE void start_scoring(float (&scores)[32], u32 queries, u32 keys, bool adds = false) {
    UNROLL for (u32 k = 0; k < WIDTH / 16; k++) {
        const u32 offset = k / 4 * 2 * PANEL + k % 4 * 32;
        asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %34, 0; " PTX_PRODUCT "%32, %33, adds, 1, 1, 0, 0; }"
                     : THIRTY_TWO(scores, 0) : "l"(descriptor(queries, offset)), "l"(descriptor(keys, offset)), "r"(k ? 1 : (u32)adds));
    }
}

// To the sums of one slice.
DEVICE void start_adding_values(float* sums, const u32 (&weights)[4][4], u32 values) {
    UNROLL for (u32 k = 0; k < 4; k++) {
        UNROLL for (u32 panel = 0; panel < SLICE / 64; panel++) {
            float* part = sums + 32 * panel;
            const u32* a = weights[k];
            asm volatile(PTX_PRODUCT "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;" : THIRTY_TWO(part, 0)
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(values, panel * 2 * PANEL + k * 16 * 128)));
        }
    }
}

// Keeps the rounding out from among the asynchronous instructions.
DEVICE void round_weights(const float (&scores)[32], u32 (&weights)[4][4]) {
    narrow_weights(scores, weights);
    UNROLL for (u32 i = 0; i < 16; i++) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
}

// Lays the 64 queries of four warps out as a tile.
DEVICE void share_queries(const Block& block, u32 tile, u32 team) {
    u32 queries[HEAD_DIM / 16][4];
    block.load_queries(queries);
    UNROLL for (u32 i = 0; i < HEAD_DIM / 4; i++) {
        const u32 address = moved(tile + 2 * tile_index(block.own_line(i % 2) % 64, block.pair()), i / 2 * 8);
        asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(queries[i / 4][i % 4]) : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(1 + team) : "memory");
}

#if HEAD_DIM <= 128

// Registers hold the sums of a segment and those of the result.
constexpr u32 BLOCK_WIDTH = HEAD_DIM;
// Whether sums are rescaled while the next tile is scored. With narrow heads, that product is too short to hide it.
constexpr bool RESCALES_LATE = HEAD_DIM > 64;
typedef TileFeeder<Filling> Feeder;

DEVICE Feeder feeder_of(const Block& block, const Ring& ring, u32) { return {block, ring}; }

// Folds the segments of the block's tiles from `first` up to `end` into `result`.
DEVICE void fold_segments(const Block& block, Ring& ring, u32 queries, u32 first, u32 end, Softmax<BLOCK_WIDTH>& result) {
    const float scale = block.attention.scale;
    Softmax<SLICE> segment;
    float scores[32] = {}, fades[2];
    u32 weights[4][4];
    auto score = [&] {
        pin(scores);
        fence_products();
        start_scoring<HEAD_DIM>(scores, queries, Feeder::keys_in(ring.stage));
        commit_products();
    };
    auto add_values_in = [&](const Ring& place) {
        fence_products();
        start_adding_values(segment.sums, weights, Feeder::values_in(place.stage));
        commit_products();
    };
    Ring following = ring;
    auto await_tile = [&](u32 i) {
        if (i < end) following.await_full();
        following.advance();
    };
    await_tile(first);
    score();
    await_products<0>(scores);
    block.hide_unseen(scores, first);
    segment.weigh(scores, scale, fades);
    await_tile(first + 1);
    round_weights(scores, weights);
    pin(segment.sums);

    bool folds_now = false;
    Fold folds[2] = {};
    auto rescale_sums = [&] {
        pin(segment.sums);
        if (folds_now) result.finish_fold(segment, folds);
        else segment.fade(fades);
        pin(segment.sums);
    };
    for (u32 i = first + 1; i < end; i++) {
        const Ring previous = ring;
        ring.advance();
        score();
        if (RESCALES_LATE) rescale_sums();
        add_values_in(previous);
        folds_now = block.starts_segment(i);
        if (folds_now) result.begin_fold(segment, folds);
        await_products<1>(scores);
        block.hide_unseen(scores, i);
        segment.weigh(scores, scale, fades);
        pin(scores);
        // Standing here, this loop also keeps the assembler from moving the next wait above the softmax.
        await_tile(i + 1);
        await_products<0>(segment.sums);
        previous.release(threadIdx.x % 32 == 0);
        if (!RESCALES_LATE) rescale_sums();
        round_weights(scores, weights);
        pin(segment.sums);
    }
    if (RESCALES_LATE) rescale_sums();
    add_values_in(ring);
    await_products<0>(segment.sums);
    ring.release(threadIdx.x % 32 == 0);
    ring.advance();
    result.fold(segment);
}

// An early partition parks what came before it in shared memory, behind the queries. A late one is a single segment, so it
// can be folded straight into those before it.
DEVICE void attend_to_tiles(const Block& block, Ring ring, u32 queries, Softmax<BLOCK_WIDTH>& result) {
    const u32 behind_queries = swizzled_memory() + block.attention.stages * Feeder::STAGE_BYTES + 4 * TILE;
    EarlierPartitions<256> earlier = {{(float4*)__cvta_shared_to_generic(behind_queries) + threadIdx.x}};
    ROLLED for (u32 first = 0, end; first < block.count; first = end) {
        end = first < block.packed_count ? block.packed_count : block.count;
        if (block.is_early(first)) {
            end = min(end, first + PARTITION - block.tile(first) % PARTITION);
            if (first > 0) earlier.park(result, result.sums);
        }
        fold_segments(block, ring, queries, first, end, result);
        earlier.unpark(result, result.sums);
    }
}

#else

// A block computes two slices of the output. Registers hold the sums of a segment, and local memory those of the result.
constexpr u32 BLOCK_WIDTH = 2 * SLICE;
typedef SliceFeeder<SLICE, 2, Filling> Feeder;

DEVICE Feeder feeder_of(const Block& block, const Ring& ring, u32 first_dimension) { return {block, ring, first_dimension}; }

// `segment` ends as the result.
DEVICE void attend_to_tiles(const Block& block, Ring ring, u32 queries, Softmax<BLOCK_WIDTH>& segment) {
    // An offset that the compiler cannot know to be zero keeps this array out of registers.
    float4 local[BLOCK_WIDTH / 8];
    ParkedSums<BLOCK_WIDTH> parked = {local + blockIdx.z};
    Totals result;
    Fold folds[2] = {};
    float scores[32] = {}, fades[2];
    u32 weights[4][4];
    Ring oldest = ring;
    auto next_slice = [&] {
        ring.await_full();
        const u32 slice = swizzled_memory() + ring.stage * Feeder::STAGE_BYTES;
        ring.advance();
        return slice;
    };
    auto release_slice = [&] { oldest.release(threadIdx.x % 32 == 0), oldest.advance(); };
    // The last slice is left running.
    auto score = [&] {
        pin(scores);
        ROLLED for (u32 slice = 0; slice < Feeder::KEY_STAGES; slice++) {
            const u32 keys = next_slice();
            fence_products();
            start_scoring<SLICE>(scores, queries + slice * Filling::SLICE_BYTES, keys, slice > 0);
            commit_products();
            if (slice == 0) continue;
            asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
            release_slice();
        }
    };
    auto add_values = [&] {
        const u32 first = next_slice(), second = next_slice();
        fence_products();
        start_adding_values(segment.sums, weights, first);
        start_adding_values(segment.sums + SLICE / 2, weights, second);
        commit_products();
    };
    score();
    await_products<0>(scores);
    release_slice();
    block.hide_unseen(scores, 0);
    segment.weigh(scores, block.attention.scale, fades);
    round_weights(scores, weights);
    pin(segment.sums);

    bool folds_now = false;
    auto rescale_sums = [&] {
        pin(segment.sums);
        if (folds_now) parked.fold_into(segment.sums, folds), parked.take(segment.sums);
        else segment.fade(fades);
        pin(segment.sums);
    };
    for (u32 i = 1; i < block.count; i++) {
        score();
        rescale_sums();
        add_values();
        folds_now = block.starts_segment(i);
        if (folds_now) result.begin_fold(segment, folds);
        await_products<1>(scores);
        release_slice();
        block.hide_unseen(scores, i);
        segment.weigh(scores, block.attention.scale, fades);
        pin(scores);
        // Standing here, this loop keeps the assembler from moving the next wait above the softmax.
        if (i + 1 < block.count) ring.await_full();
        await_products<0>(segment.sums);
        release_slice(), release_slice();
        round_weights(scores, weights);
        pin(segment.sums);
    }
    rescale_sums();
    add_values();
    await_products<0>(segment.sums);
    result.begin_fold(segment, folds);
    parked.fold_into(segment.sums, folds);
    (Totals&)segment = result;
}

#endif

// A multiprocessor holds one block at a time, and would idle while the next one's queries come from memory. This brings
// into L2 those of the block that starts about when this one ends.
DEVICE void prefetch_successors_queries(const Attention& attention, u32 shares) {
    u32 processors;
    asm("mov.u32 %0, %%nsmid;" : "=r"(processors));
    const u32 column = (blockIdx.x + processors) % gridDim.x, index = blockIdx.y + (blockIdx.x + processors) / gridDim.x;
    if (index >= gridDim.y || column % shares) return;
    const Block next(attention, column / shares, 0, index);
    ROLLED for (u32 line = threadIdx.x % 32; line < next.work.lines; line += 32) {
        const Element* query = (const Element*)(attention.qkv + next.start_of(line, attention.stride));
        ROLLED for (u32 d = 0; d < attention.pool.head_dim; d += 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(query + d));
    }
}

// Two teams of four warps take 64 lines each. A third feeds them, and gives them most of its registers. The blocks that
// share a head's output are neighbours, so that they find each other's keys in L2.
KERNEL __launch_bounds__(384, 1) attend_pipelined(const __grid_constant__ Attention attention) {
    constexpr u32 SHARES = HEAD_DIM / BLOCK_WIDTH;
    __shared__ u64 barriers[2 * MAX_STAGES];
    admit_next_kernel();
    if (Block::is_padding(attention)) return;
    const Block block(attention, blockIdx.x / SHARES, threadIdx.x / 32 * 16);
    const u32 first_dimension = blockIdx.x % SHARES * BLOCK_WIDTH;
    const u32 team = from_first_lane(threadIdx.x / 128), busy_teams = (block.work.lines + 63) / 64;
    const Ring ring = {shared_address(barriers), attention.stages};
    ring.prepare(FILLERS, 4 * busy_teams);

    if (team == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FEEDER_REGISTERS));
        if (threadIdx.x >= 256 + 32 * FILLERS) return;
        if (KV_Q8 || is_elected()) {
            Feeder feeder = feeder_of(block, ring, first_dimension);
            ROLLED for (u32 pass = 0; pass < 2; pass++) {
                feeder.feed_until(pass ? NONE : min(attention.stages, feeder.settled()));
                await_earlier_kernels();
            }
        }
        __syncwarp();
        if (threadIdx.x < 256 + 32) prefetch_successors_queries(attention, SHARES);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((504 - FEEDER_REGISTERS) / 2));
        if (team >= busy_teams) return;
        await_earlier_kernels();
        const u32 queries = swizzled_memory() + attention.stages * Feeder::STAGE_BYTES + team * 2 * TILE;
        share_queries(block, queries, team);
        Softmax<BLOCK_WIDTH> result;
        if (block.count > 0) attend_to_tiles(block, ring, queries, result);
        block.store(result, first_dimension, block.sinks());
    }
}

#endif
