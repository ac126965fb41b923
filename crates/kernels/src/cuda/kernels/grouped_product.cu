// The product of each expert's matrix with the rows of its group, for one type of weights.
//
// One block runs on each multiprocessor. Its last four warps fill a ring: they stream weights, and gather rows of x. Each
// other warp widens one tile in registers and multiplies it with all those rows. Every output is one chain of tensor-core
// steps over the inner dimension, first to last, so neither the size of a group nor a place in it changes a bit.

constexpr u32 MULTIPLIERS = 32 * GROUPED_TILES, WARPS = (MULTIPLIERS + LOADERS) / 32;

// For few rows a warp is faster by itself than in one of Hopper's teams of four.
template <u32 ROWS> constexpr bool IS_NARROW = ROWS <= 16;
template <u32 ROWS> constexpr bool IN_TEAMS = HOPPER && !IS_NARROW<ROWS>;

// Adds a panel of a tile times that of ROWS rows of x. Both are in shared memory.
template <u32 ROWS> DEVICE void add_panel(float (&sums)[ROWS / 2], u32 tile, u32 x) {
    const u32 lane = threadIdx.x % 32;
    Share share;
    share.load((const char*)__cvta_shared_to_generic(tile), lane);
    UNROLL for (u32 step = 0; step < 4; step += 2) {
        u32 weights[2][4];
        UNROLL for (u32 i = 0; i < 2; i++) share.widen(step + i, weights[i]);
        if constexpr (IN_TEAMS<ROWS>) {
#if HOPPER
            // Keeps the compiler from widening past the fence.
            UNROLL for (u32 i = 0; i < 8; i++) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
            fence_products();
            UNROLL for (u32 i = 0; i < 2; i++) start_product(sums, weights[i], descriptor(x, 32 * (step + i)));
            commit_products();
            // The other teams keep the tensor cores busy. With steps in flight from one panel to the next, the compiler
            // would run all steps one by one.
            if (step == 2) await_products<0>(sums);
#endif
        } else {
            UNROLL for (u32 t = 0; t < ROWS / 8; t++) {
                u32 rows[4];
                load_matrices(rows, x + swizzled(8 * t + lane % 8, 2 * step + lane / 8));
                UNROLL for (u32 i = 0; i < 2; i++) multiply_add(sums + 4 * t, weights[i], rows[2 * i], rows[2 * i + 1]);
            }
        }
    }
}

// Mirrors `Staging` in experts/parameters.rs. A stage holds `panels` panels of `rows` rows of x, and then as many
// columns of each tile. The tables of the block's `WorkList` follow the last stage.
struct Staging {
    u32 rows, panels, stages, stage_bytes;
};

// The weights of the next product. Mirrors `Lookahead` in experts/parameters.rs.
struct Lookahead {
    const char* weights;
    // Those of one expert, and the most that a block asks for.
    u32 expert_bytes, block_bytes;
};

template <u32 MAX_ROWS, class Pair, class Works> struct GroupedProduct {
    // For few rows, two warps stream weights before the block's turn, while the other two wait for x. For many, all four
    // are needed for both.
    static constexpr bool SPLITS_LOADING = MAX_ROWS == SELF_ROUTED_ROWS;
    static constexpr u32 GATHERERS = SPLITS_LOADING ? LOADERS / 2 : LOADERS, STREAMING_WARPS = GATHERERS / 32;

    const Product& p;
    const Staging& staging;
    const Groups<Pair>& groups;
    const Works& works;
    u32 memory;

    DEVICE u32 x_at(u32 stage, u32 panel) const { return memory + stage * staging.stage_bytes + panel * staging.rows * ROW_BYTES; }
    DEVICE u32 tile_at(u32 stage, u32 tile) const { return x_at(stage, staging.panels) + tile * staging.panels * PANEL_BYTES; }

    DEVICE const char* tiles_of(const Work& work) const { return p.weights + p.tile_index(work.expert, work.first_tile) * p.tile_bytes; }

    // Calls `visit(first_panel, panels)` for each stage of a work.
    template <class Visit> DEVICE void each_stage(Ring& ring, Visit visit) const {
        ROLLED for (u32 first = 0; first < p.inner / 64; first += staging.panels, ring.advance()) {
            visit(first, min(staging.panels, p.inner / 64 - first));
        }
    }

    // The streaming warps take turns at the tiles.
    DEVICE void load_weights(const Ring& ring, const Work& work, const char* from, u32 bytes, u32 loader) const {
#if HOPPER
        if (is_elected()) {
            ring.fill_with((work.tiles + STREAMING_WARPS - 1 - loader) / STREAMING_WARPS * bytes);
            ROLLED for (u32 tile = loader; tile < work.tiles; tile += STREAMING_WARPS) {
                copy_bytes(tile_at(ring.stage, tile), from + tile * p.tile_bytes, bytes, ring, work.shares_weights ? EVICT_NORMALLY : EVICT_FIRST);
            }
        }
        __syncwarp();
#else
        ROLLED for (u32 tile = loader; tile < work.tiles; tile += STREAMING_WARPS) {
            for (u32 at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16) {
                copy_async(tile_at(ring.stage, tile) + at, from + tile * p.tile_bytes + at);
            }
        }
#endif
    }

    // Brings this work's share of the next product's weights to L2, so that memory stays busy between the two kernels.
    DEVICE void look_ahead(const Work& work, const Lookahead& next) const {
#if HOPPER
        constexpr u32 PIECE = 2048;
        const u32 per_tile = next.expert_bytes / p.tiles / 16 * 16, bytes = min(work.tiles * per_tile, next.block_bytes);
        const char* start = next.weights + (u64)work.expert * next.expert_bytes + work.first_tile * per_tile;
        for (u32 at = threadIdx.x % 32 * PIECE; at < bytes; at += 32 * PIECE) {
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + at), "r"(min(PIECE, bytes - at)) : "memory");
        }
#endif
    }

    // Eight threads copy a row's panel. The stage's rows past the work's last hold anything, and their sums are dropped.
    DEVICE void load(Ring& ring, const Work& work, u32 top_k, u32 loader, bool streams, bool gathers) const {
        constexpr u32 AT_ONCE = GATHERERS / 8, PASSES = MAX_ROWS / AT_ONCE;
        const u32 first_row = threadIdx.x % GATHERERS / 8, piece = threadIdx.x % 8, place = swizzled(first_row, piece);
        const Pair* pairs = groups.of(work.expert) + work.first_member;
        // With an address worked out for each copy, loading would be slower than multiplying.
        const Element* sources[PASSES] = {};
        UNROLL for (u32 i = 0; i < PASSES && gathers; i++) {
            const u32 pair = pairs[min(first_row + AT_ONCE * i, work.rows - 1)];
            sources[i] = p.x + (u64)p.x_row(pair, top_k) * p.inner + 8 * piece;
        }
        each_stage(ring, [&](u32 first_panel, u32 panels) {
            ring.await_free();
            if (streams) load_weights(ring, work, tiles_of(work) + first_panel * PANEL_BYTES, panels * PANEL_BYTES, loader);
            ROLLED for (u32 panel = 0; panel < panels && gathers; panel++) {
                UNROLL for (u32 i = 0; i < PASSES; i++) {
                    if (i > 0 && AT_ONCE * i % ROW_GRANULE == 0 && AT_ONCE * i >= work.rows) break;
                    // Later passes repeat the last row instead, which is cheaper than asking.
                    const bool is_wanted = AT_ONCE * i >= ROW_GRANULE || first_row + AT_ONCE * i < work.rows;
                    if (is_wanted) copy_async(x_at(ring.stage, panel) + place + AT_ONCE * i * ROW_BYTES, sources[i]);
                }
                UNROLL for (u32 i = 0; i < PASSES; i++) {
                    sources[i] += 64;
                    // Keeps the compiler from adding an offset at each copy instead.
                    asm volatile("" : "+l"(sources[i]));
                }
            }
            ring.fill_when_copied();
        });
    }

    static DEVICE void release(const Ring& ring) {
        __syncwarp();
        ring.release(threadIdx.x % 32 == 0);
    }

    template <u32 ROWS> DEVICE void sum(float (&sums)[ROWS / 2], Ring& ring, u32 tile) const {
        each_stage(ring, [&](u32, u32 panels) {
            const auto add = [&](u32 panel) {
                add_panel<ROWS>(sums, tile_at(ring.stage, tile) + panel * PANEL_BYTES, x_at(ring.stage, panel));
            };
            ring.await_full();
            // A team reads x by another path than the one that it was written by.
            if constexpr (IN_TEAMS<ROWS>) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            // Narrow steps are short, so the next panel must be on its way during them.
            if (IS_NARROW<ROWS> && panels == MAX_STAGE_PANELS) {
                UNROLL for (u32 panel = 0; panel < MAX_STAGE_PANELS; panel++) add(panel);
            } else {
                ROLLED for (u32 panel = 0; panel < panels; panel++) add(panel);
            }
            release(ring);
        });
    }

    // Calls `store(pair, first, second, is_wanted)` with this lane's sums of up to 32 rows. Lane `l` has the pair of row `l`.
    template <u32 ROWS, class Store> static DEVICE void each_couple(const float* sums, u32 lane, u32 pairs, int rows, Store store) {
        UNROLL for (u32 i = 0; i < ROWS / 4; i++) {
            const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
            store(__shfl_sync(WHOLE_WARP, pairs, row), sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2], row < rows);
        }
    }

    template <u32 ROWS> DEVICE void finish(const float (&sums)[ROWS / 2], const Work& work, u32 couple, float2 bias) const {
        constexpr u32 RUN = ROWS < 32 ? ROWS : 32, RUNS = ROWS / RUN;
        // Read anew, or the compiler would hold all that follows from it in registers while the steps need them.
        u32 lane;
        asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
        const Pair* members = groups.of(work.expert) + work.first_member;
        u32 pairs[RUNS];
        UNROLL for (u32 run = 0; run < RUNS; run++) pairs[run] = members[min(RUN * run + lane, work.rows - 1)];
        if (!p.is_first) {
            UNROLL for (u32 run = 0; run < RUNS; run++) {
                each_couple<RUN>(sums + RUN / 2 * run, lane, pairs[run], work.rows - RUN * run, p.store_outputs(couple, bias));
            }
            return;
        }
        // Unrolled for each gating and each width, this would be most of the kernel.
        ROLLED for (u32 run = 0; run < RUNS; run++) {
            float own_sums[RUN / 2];
            u32 own_pairs;
            UNROLL for (u32 other = 0; other < RUNS; other++) {
                if (other > 0 && other != run) continue;
                UNROLL for (u32 i = 0; i < RUN / 2; i++) own_sums[i] = sums[RUN / 2 * other + i];
                own_pairs = pairs[other];
            }
            const auto store_with = [&](auto store) { each_couple<RUN>(own_sums, lane, own_pairs, work.rows - RUN * run, store); };
            if constexpr (UNGATED) store_with(p.store_squared_relu(couple));
            else with_gating(p.gating, [&](auto gated) { store_with(p.store_gated(couple, bias, gated)); });
        }
    }

    // Takes the narrowest steps that hold the work's rows.
    template <u32 ROWS = 8> DEVICE void multiply(Ring& ring, const Work& work, u32 warp) const {
        if constexpr (ROWS < MAX_ROWS) {
            if (work.rows > ROWS) return multiply<ROWS + (ROWS < ROW_GRANULE ? ROWS : ROW_GRANULE)>(ring, work, warp);
        }
        // A team's warps past the last tile multiply whatever lies there.
        if ((IN_TEAMS<ROWS> ? warp / 4 * 4 : warp) >= work.tiles) {
            return each_stage(ring, [&](u32, u32) { ring.await_full(), release(ring); });
        }
        const u32 couple = 8 * (work.first_tile + min(warp, work.tiles - 1)) + threadIdx.x % 32 / 4;
        const float2 bias = p.bias(work.expert, couple);
        float sums[ROWS / 2] = {};
        sum<ROWS>(sums, ring, warp);
        if (warp < work.tiles) finish<ROWS>(sums, work, couple, bias);
    }

    // Ends with a barrier of the whole block.
    static DEVICE Ring prepare_ring(const Staging& staging) {
        __shared__ u64 barriers[2 * MAX_STAGES];
        // The shuffle keeps the compiler from working the address out again, slowly, at each use.
        const Ring ring = {from_first_lane(shared_address(barriers)), staging.stages};
        ring.prepare(LOADERS + (HOPPER ? STREAMING_WARPS : 0), GROUPED_TILES);
        return ring;
    }

    // The whole block calls this.
    DEVICE void run(Ring ring, u32 top_k, const Lookahead& next) const {
        // The sums of the widest steps need more than an equal share of the registers.
        constexpr bool TRADES_REGISTERS = IN_TEAMS<MAX_ROWS>;
        const u32 warp = from_first_lane(threadIdx.x / 32);
        if (warp < GROUPED_TILES) {
            if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 152;");
            works.each(false, [&](const Work& work) { multiply(ring, work, warp); });
        } else {
            if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
            const u32 loader = warp - GROUPED_TILES;
            const bool streams = !SPLITS_LOADING || loader < STREAMING_WARPS, gathers = !SPLITS_LOADING || !streams;
            if (gathers) await_earlier_kernels();
            Work last = {};
            works.each(loader == 0, [&](const Work& work) { load(ring, last = work, top_k, loader, streams, gathers); });
            if (next.weights && loader == 0) look_ahead(last, next);
            asm volatile("cp.async.wait_all;" ::: "memory");
        }
    }
};

DEVICE u32* tables(const Staging& staging) {
    return (u32*)__cvta_shared_to_generic(swizzled_memory() + staging.stages * staging.stage_bytes);
}

// For any number of rows, after `route`.
KERNEL __launch_bounds__(MULTIPLIERS + LOADERS, 1) grouped_product(const Router router, const Product p, const Staging staging) {
    typedef GroupedProduct<MAX_SLICE_ROWS, u32, WorkList> Block;
    __shared__ WorkQueue queue;
    WorkList works = {tables(staging), tables(staging) + router.count, router.count, p.tiles, router.works_taken() + p.is_first, queue};
    queue.ring().prepare(1, WARPS - 1);
    const Ring ring = Block::prepare_ring(staging);
    take_turn();
    for (u32 expert = threadIdx.x; expert < router.count; expert += blockDim.x) works.sizes[expert] = router.groups.sizes[expert];
    // Where teams multiply, a part is whole teams.
    works.prepare(staging.rows, HOPPER && staging.rows > ROW_GRANULE ? 4 : 1);
    Block{p, staging, router.groups, works, swizzled_memory()}.run(ring, router.top_k, {});
}

// For up to SELF_ROUTED_ROWS rows and 256 pairs, where a launch of `route` would take longer than routing does. Each
// block routes all rows for itself, a warp for each. The first product admits the down product only in its own turn,
// when the logits are written, so the down product may route and stream its weights before its turn.
KERNEL __launch_bounds__(MULTIPLIERS + LOADERS, 1) routed_product(
        const Router router, const Product p, const Staging staging, const Lookahead next, u32 rows) {
    static_assert(SELF_ROUTED_ROWS <= WARPS && MAX_TOP_K <= 32, "a row has a warp, and a rank a lane");
    typedef GroupedProduct<SELF_ROUTED_ROWS, unsigned char, ShortWorkList> Block;
    __shared__ u32 chosen[MAX_EXPERTS / 32];
    const Groups<unsigned char> groups = {tables(staging), (unsigned char*)(tables(staging) + router.count), SELF_ROUTED_ROWS};
    // The first warp has the last row, because it also prepares the ring.
    const u32 row = (threadIdx.x / 32 - 1) % WARPS, live_rows = *router.live_rows;
    ROLLED for (u32 expert = threadIdx.x; expert < router.count; expert += blockDim.x) groups.sizes[expert] = 0;
    if (row == 1) chosen[threadIdx.x % 32] = 0;
    if (p.is_first) await_earlier_kernels();
    admit_next_kernel();
    Choice choice = {};
    if (row < rows) choice = router.choose(row);
    const Ring ring = Block::prepare_ring(staging);
    const bool is_live = row < min(rows, live_rows);
    if (is_live && threadIdx.x % 32 < router.top_k) {
        atomicOr(chosen + choice.expert / 32, 1u << choice.expert % 32);
        groups.join(choice.expert, row * router.top_k + threadIdx.x % 32);
    }
    __syncthreads();
    const ShortWorkList works(groups.sizes, chosen, p.tiles);
    // For `combine`. The last block is the likeliest to have no work.
    if (p.is_first && blockIdx.x == gridDim.x - 1 && is_live) router.record(row, choice);
    Block{p, staging, groups, works, swizzled_memory()}.run(ring, router.top_k, next);
}
