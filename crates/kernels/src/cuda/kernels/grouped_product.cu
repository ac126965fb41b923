// The product of each expert's matrix with the rows of its group, for one type of weights.
//
// One block runs on each multiprocessor. Its last four warps fill a ring: one streams weights, and the others gather rows
// of x. Each other warp widens one tile in registers and multiplies it with all those rows. Every output is one chain of
// tensor-core steps over the inner dimension, first to last, so neither the size of a group nor a place in it changes a bit.

constexpr u32 MULTIPLIERS = 32 * GROUPED_TILES, GATHERERS = LOADERS - 32;
// Up to this many rows a warp multiplies by itself. For more, Hopper's teams of four warps are faster.
constexpr u32 MAX_WARP_ROWS = HOPPER ? 16 : MAX_SLICE_ROWS;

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

template <u32 MAX_ROWS, class Pair> struct GroupedProduct {
    const Product& p;
    const Staging& staging;
    const Groups<Pair>& groups;
    const WorkList& works;
    u32 memory;

    DEVICE u32 x_at(u32 stage, u32 panel) const { return memory + stage * staging.stage_bytes + panel * staging.rows * ROW_BYTES; }
    DEVICE u32 tile_at(u32 stage, u32 tile) const { return x_at(stage, staging.panels) + tile * staging.panels * PANEL_BYTES; }

    // Calls `visit(first_panel, panels)` for each stage of a work.
    template <class Visit> DEVICE void each_stage(Ring& ring, Visit visit) const {
        ROLLED for (u32 first = 0; first < p.inner / 64; first += staging.panels, ring.advance()) {
            visit(first, min(staging.panels, p.inner / 64 - first));
        }
    }

    DEVICE void load_weights(Ring& ring, const Work& work) const {
        const char* tiles = p.weights + p.tile_index(work.expert, work.first_tile) * p.tile_bytes;
        each_stage(ring, [&](u32 first_panel, u32 panels) {
            const u32 offset = first_panel * PANEL_BYTES, bytes = panels * PANEL_BYTES;
            ring.await_free();
#if HOPPER
            if (is_elected()) {
                ring.fill_with(work.tiles * bytes);
                ROLLED for (u32 tile = 0; tile < work.tiles; tile++) {
                    copy_bytes(tile_at(ring.stage, tile), tiles + tile * p.tile_bytes + offset, bytes, ring,
                               work.shares_weights ? EVICT_NORMALLY : EVICT_FIRST);
                }
            }
            __syncwarp();
#else
            for (u32 at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16) {
                for (u32 tile = 0; tile < work.tiles; tile++) {
                    copy_async(tile_at(ring.stage, tile) + at, tiles + tile * p.tile_bytes + offset + at);
                }
            }
            ring.fill_when_copied();
#endif
        });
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

    // Eight threads copy a row's panel. The stage's other rows keep what they held, and their sums are dropped.
    DEVICE void gather(Ring& ring, const Work& work, u32 top_k) const {
        constexpr u32 AT_ONCE = GATHERERS / 8, PASSES = (MAX_ROWS + AT_ONCE - 1) / AT_ONCE;
        static_assert(AT_ONCE % 8 == 4, "the swizzle below relies on it");
        const u32 first_row = (threadIdx.x - MULTIPLIERS - 32) / 8, piece = threadIdx.x % 8;
        const Pair* pairs = groups.of(work.expert) + work.first_member;
        u32 sources[PASSES];
        UNROLL for (u32 i = 0; i < PASSES; i++) sources[i] = pairs[min(first_row + AT_ONCE * i, work.rows - 1)];
        UNROLL for (u32 i = 0; i < PASSES; i++) sources[i] = p.x_row(sources[i], top_k);
        const int rows_left = work.rows - first_row;
        each_stage(ring, [&](u32 first_panel, u32 panels) {
            ring.await_free();
            ROLLED for (u32 panel = 0; panel < panels; panel++) {
                const Element* columns = p.x + 64 * (first_panel + panel) + 8 * piece;
                const u32 to = x_at(ring.stage, panel) + swizzled(first_row, piece);
                UNROLL for (u32 i = 0; i < PASSES; i++) {
                    if (i % 4 == 2 && AT_ONCE * i >= work.rows) break;
                    // Keeps the compiler from holding all the rows' addresses, for which these warps lack the registers.
                    asm volatile("" : "+r"(sources[i]));
                    const char* from = (const char*)columns + (u64)sources[i] * (u32)(p.inner * sizeof(Element));
                    // Odd passes are four rows further on in the swizzle.
                    if ((int)(AT_ONCE * i) < rows_left) copy_async((to ^ i % 2 * 64) + AT_ONCE * i * ROW_BYTES, from);
                }
            }
            ring.fill_when_copied();
        });
    }

    // Adds two steps, from `step` of a panel on.
    template <u32 ROWS> static DEVICE void add_steps(float (&sums)[ROWS / 2], const Share& share, u32 step, u32 x) {
        u32 weights[2][4];
        UNROLL for (u32 i = 0; i < 2; i++) share.widen(step + i, weights[i]);
        if constexpr (ROWS <= MAX_WARP_ROWS) {
            const u32 lane = threadIdx.x % 32;
            UNROLL for (u32 t = 0; t < ROWS / 8; t++) {
                u32 rows[4];
                load_matrices(rows, x + swizzled(8 * t + lane % 8, step * 2 + lane / 8));
                UNROLL for (u32 i = 0; i < 2; i++) multiply_add(sums + 4 * t, weights[i], rows[2 * i], rows[2 * i + 1]);
            }
        } else {
#if HOPPER
            // Keeps the compiler from widening past the fence.
            UNROLL for (u32 i = 0; i < 8; i++) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
            UNROLL for (u32 i = 0; i < 2; i++) start_product(sums, weights[i], descriptor(x, (step + i) * 32));
            asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
#endif
        }
    }

    template <u32 ROWS> DEVICE void sum(float (&sums)[ROWS / 2], Ring& ring, const Work& work, u32 warp) const {
        constexpr bool IN_TEAMS = ROWS > MAX_WARP_ROWS;
        // A team's warps past the last tile multiply whatever lies there.
        const bool has_tile = (IN_TEAMS ? warp / 4 * 4 : warp) < work.tiles;
        each_stage(ring, [&](u32, u32 panels) {
            ring.await_full();
            if (has_tile) {
#if HOPPER
                // A team reads x by another path than the one that the gatherers wrote it by.
                if (IN_TEAMS) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
                if (IN_TEAMS) pin(sums);
#endif
                // Narrow steps are short, so the next panel must be on its way during them.
                constexpr u32 AT_ONCE = ROWS <= SELF_ROUTED_ROWS ? 2 : 1;
                _Pragma("unroll AT_ONCE") for (u32 panel = 0; panel < panels; panel++) {
                    Share share;
                    share.load((const char*)__cvta_shared_to_generic(tile_at(ring.stage, warp) + panel * PANEL_BYTES), threadIdx.x % 32);
                    UNROLL for (u32 step = 0; step < 4; step += 2) add_steps<ROWS>(sums, share, step, x_at(ring.stage, panel));
#if HOPPER
                    // The other teams keep the tensor cores busy. With steps in flight across this loop, the compiler
                    // would run all steps one by one.
                    if (IN_TEAMS) await_products<0>(sums);
#endif
                }
            }
            __syncwarp();
            ring.release(threadIdx.x % 32 == 0);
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
        if (!p.is_gated) {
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
            with_gating(p.gating, [&](auto gated) {
                each_couple<RUN>(own_sums, lane, own_pairs, work.rows - RUN * run, p.store_gated(couple, bias, gated));
            });
        }
    }

    // Takes the narrowest steps that hold the work's rows.
    template <u32 ROWS = 8> DEVICE void multiply(Ring& ring, const Work& work, u32 warp) const {
        if constexpr (ROWS < MAX_ROWS) {
            if (work.rows > ROWS) return multiply<ROWS + (ROWS < ROW_GRANULE ? ROWS : ROW_GRANULE)>(ring, work, warp);
        }
        const u32 couple = 8 * (work.first_tile + min(warp, work.tiles - 1)) + threadIdx.x % 32 / 4;
        const float2 bias = p.bias(work.expert, couple);
        float sums[ROWS / 2] = {};
        sum<ROWS>(sums, ring, work, warp);
        if (warp < work.tiles) finish<ROWS>(sums, work, couple, bias);
    }

    // The whole block calls this. Weights start to stream at once, and x in the block's turn.
    DEVICE void run(Ring ring, u32 top_k, const Lookahead& next) const {
        // The sums of the widest steps need more than an equal share of the registers.
        constexpr bool TRADES_REGISTERS = HOPPER && MAX_ROWS > SELF_ROUTED_ROWS;
        const u32 warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
        if (warp < GROUPED_TILES) {
            if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 152;");
            works.each([&](const Work& work) { multiply(ring, work, warp); });
        } else {
            if constexpr (TRADES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
            if (warp == GROUPED_TILES) {
                Work last = {};
                works.each([&](const Work& work) { load_weights(ring, last = work); });
                if (next.weights) look_ahead(last, next);
            } else {
                await_earlier_kernels();
                works.each([&](const Work& work) { gather(ring, work, top_k); });
            }
            asm volatile("cp.async.wait_all;" ::: "memory");
        }
    }
};

// Ends with a barrier of the whole block.
DEVICE Ring prepare_ring(const Staging& staging) {
    __shared__ u64 barriers[2 * MAX_STAGES];
    const Ring ring = {shared_address(barriers), staging.stages};
    ring.prepare(HOPPER ? GATHERERS + 1 : LOADERS, GROUPED_TILES);
    return ring;
}

DEVICE WorkList work_list(const Router& router, const Product& p, const Staging& staging) {
    u32* tables = (u32*)__cvta_shared_to_generic(swizzled_memory() + staging.stages * staging.stage_bytes);
    return {tables, tables + router.count, router.count, p.tiles};
}

// For any number of rows, after `route`.
KERNEL __launch_bounds__(MULTIPLIERS + LOADERS, 1) grouped_product(const Router router, const Product p, const Staging staging) {
    WorkList works = work_list(router, p, staging);
    const Ring ring = prepare_ring(staging);
    take_turn();
    for (u32 expert = threadIdx.x; expert < router.count; expert += blockDim.x) works.sizes[expert] = router.groups.sizes[expert];
    works.prepare(staging.rows, HOPPER && staging.rows > ROW_GRANULE ? 4 : 1);
    GroupedProduct<MAX_SLICE_ROWS, u32>{p, staging, router.groups, works, swizzled_memory()}.run(ring, router.top_k, {});
}

// For up to SELF_ROUTED_ROWS rows, where a launch of `route` would take longer than routing does. Each block routes all rows for
// itself, a warp for each. The gated product admits the next only in its own turn, when the logits are written. So that
// one can route, and stream its weights, before its turn.
KERNEL __launch_bounds__(MULTIPLIERS + LOADERS, 1) routed_product(
        const Router router, const Product p, const Staging staging, const Lookahead next, u32 rows) {
    static_assert(SELF_ROUTED_ROWS <= (MULTIPLIERS + LOADERS) / 32 && SELF_ROUTED_ROWS * MAX_TOP_K <= 256, "a row has a warp, and a pair a byte");
    WorkList works = work_list(router, p, staging);
    const Groups<unsigned char> groups = {works.sizes, (unsigned char*)(works.ends + router.count), SELF_ROUTED_ROWS};
    const u32 row = threadIdx.x / 32, live_rows = min(rows, *router.live_rows);
    for (u32 expert = threadIdx.x; expert < router.count; expert += blockDim.x) works.sizes[expert] = 0;
    const Ring ring = prepare_ring(staging);
    if (p.is_gated) await_earlier_kernels();
    admit_next_kernel();
    Choice choice = {};
    if (row < live_rows) router.join(groups, row, choice = router.choose(row));
    works.prepare(SELF_ROUTED_ROWS, 1);
    if (p.is_gated && blockIdx.x == gridDim.x - 1 && row < live_rows) router.record(row, choice);
    GroupedProduct<SELF_ROUTED_ROWS, unsigned char>{p, staging, groups, works, swizzled_memory()}.run(ring, router.top_k, next);
}
