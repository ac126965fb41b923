// Attention on many lines with Hopper's asynchronous matrix instructions, which round as those of single warps do.
// While one tile's values are added, the next tile's scores go through the softmax.
#if HOPPER

// sums (64 x 64) += a (64 x 16) b (16 x 64), on four warps.
#define PTX_PRODUCT                                                                \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32." PTX_FORMAT "." PTX_FORMAT        \
    " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"      \
    " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "

// The queries lie in shared memory: NVRTC 13.0 overwrites a register operand that lives on through the loop.
DEVICE void start_scoring(float (&scores)[32], u32 queries, u32 keys) {
    pin(scores);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (u32 k = 0; k < HEAD_DIM / 16; k++) {
        const u32 offset = k / 4 * 2 * PANEL + k % 4 * 32;
        asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %34, 0; " PTX_PRODUCT "%32, %33, adds, 1, 1, 0, 0; }"
                     : THIRTY_TWO(scores, 0) : "l"(descriptor(queries, offset)), "l"(descriptor(keys, offset)), "r"(k));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

DEVICE void start_adding_values(float (&sums)[SLICE / 2], const u32 (&weights)[4][4], u32 values) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (u32 k = 0; k < 4; k++) {
        UNROLL for (u32 panel = 0; panel < SLICE / 64; panel++) {
            float* part = sums + 32 * panel;
            const u32* a = weights[k];
            asm volatile(PTX_PRODUCT "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;" : THIRTY_TWO(part, 0)
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(values, panel * 2 * PANEL + k * 16 * 128)));
        }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Lays the 64 queries of four warps out as a tile.
DEVICE void share_queries(const Block& block, const float* qkv, u32 stride, u32 tile, u32 team) {
    u32 queries[HEAD_DIM / 16][4];
    block.load_queries(qkv, stride, queries);
    UNROLL for (u32 i = 0; i < HEAD_DIM / 4; i++) {
        const u32 address = tile + 2 * tile_index(block.own_line(i % 2) % 64, i / 2 * 8 + block.pair());
        asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(queries[i / 4][i % 4]) : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(1 + team) : "memory");
}

DEVICE void attend_to_tiles(const Block& block, Ring ring, u32 queries, float scale, Softmax<SLICE>& result) {
    auto keys_in = [&](const Ring& place) { return swizzled_memory() + place.stage * STAGE_BYTES; };
    Softmax<SLICE> segment;
    float scores[32] = {}, fades[2];
    u32 weights[4][4];
    auto round_weights = [&] {
        narrow_weights(scores, weights);
        UNROLL for (u32 i = 0; i < 16; i++) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
        pin(segment.sums);
    };
    Ring following = ring;
    auto await_tile = [&](u32 i) {
        if (i < block.count) following.await_full();
        following.advance();
    };
    await_tile(0);
    start_scoring(scores, queries, keys_in(ring));
    await_products<0>(scores);
    block.hide_unseen(scores, 0);
    segment.weigh(scores, scale, fades);
    await_tile(1);
    round_weights();

    for (u32 i = 1; i < block.count; i++) {
        const Ring previous = ring;
        ring.advance();
        start_scoring(scores, queries, keys_in(ring));
        start_adding_values(segment.sums, weights, keys_in(previous) + 2 * TILE);
        const bool folds_now = block.starts_segment(i);
        Fold folds[2];
        if (folds_now) result.begin_fold(segment, folds);
        await_products<1>(scores);
        block.hide_unseen(scores, i);
        segment.weigh(scores, scale, fades);
        pin(scores);
        // Standing here, this loop also keeps the assembler from moving the next wait above the softmax.
        await_tile(i + 1);
        await_products<0>(segment.sums);
        previous.release();
        if (folds_now) result.finish_fold(segment, folds);
        else segment.fade(fades);
        round_weights();
    }
    start_adding_values(segment.sums, weights, keys_in(ring) + 2 * TILE);
    await_products<0>(segment.sums);
    result.fold(segment);
}

// Two teams of four warps take 64 lines each. A third feeds them, and gives them most of its registers.
KERNEL __launch_bounds__(384, 1) attend_pipelined(ATTENTION_PARAMETERS) {
    __shared__ u64 barriers[2 * MAX_STAGES];
    admit_next_kernel();
    if (works[blockIdx.y].lines == 0) return;
    const Block block(POOL, works[blockIdx.y], behind, ahead);
    const u32 team = __shfl_sync(WHOLE_WARP, threadIdx.x / 128, 0), busy_teams = (block.work.lines + 63) / 64;
    const Ring ring = {shared_address(barriers), stages};
    ring.prepare(1, 128 * busy_teams);
    await_earlier_kernels();

    if (team == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        Feeder feeder = {block, tables, ring};
        feeder.look_up();
        if (threadIdx.x == 256) feeder.feed_until(block.count);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        if (team >= busy_teams) return;
        const u32 queries = swizzled_memory() + stages * STAGE_BYTES + team * 2 * TILE;
        share_queries(block, qkv, stride, queries, team);
        Softmax<SLICE> result;
        if (block.count > 0) attend_to_tiles(block, ring, queries, scale, result);
        block.store(result, blockIdx.z * SLICE, out, out_stride, partials);
    }
}

#endif
