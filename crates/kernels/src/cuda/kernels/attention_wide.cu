// Attention on heads that are too wide for one warp's registers, with the matrix instructions of single warps.
//
// A team of PARTS warps shares 16 lines. Each warp scores its part of a tile's keys, and the team exchanges the scores.
// Each then takes the whole softmax, as a warp on its own would, and adds its part of every stage of values.
#if HEAD_DIM > 128

// What a team keeps in shared memory, behind the ring: a fragment for each lane. `of_teams` in attention_kernels.rs sizes it.
struct TeamMemory {
    uint4 queries[HEAD_DIM / 16][32];
    float4 scores[8][32];
};

// The dimensions in a stage. Fewer and larger stages mean fewer waits, where shared memory allows them.
constexpr u32 STAGE_WIDTH = HOPPER ? 2 * SLICE : SLICE;

// On Hopper, a last warp feeds the teams.
template <u32 TEAMS, u32 PARTS> DEVICE void attend_in_teams(const Attention& attention) {
    constexpr u32 STAGES_A_TILE = HEAD_DIM / STAGE_WIDTH, RUN = STAGE_WIDTH / PARTS, OWN_STEPS = HEAD_DIM / 16 / PARTS;
    typedef SliceFeeder<STAGE_WIDTH, STAGES_A_TILE> Feeder;
    __shared__ u64 barriers[2 * MAX_STAGES];
    admit_next_kernel();
    if (Block::is_padding(attention)) return;
    const u32 lane = threadIdx.x % 32, warp = from_first_lane(threadIdx.x / 32), stages = attention.stages;
    const u32 part = warp % PARTS, team = TEAMS > 1 ? warp / PARTS : 0;
    const Block block(attention, blockIdx.x, 16 * team);
    const bool has_lines = TEAMS == 1 || block.warp_line < block.work.lines;
    Ring ring = {shared_address(barriers), stages};
    Feeder feeder = {block, ring};
    ring.prepare(HOPPER ? 1 : 32 * TEAMS * PARTS, TEAMS * PARTS);
    auto feed_around_turn = [&](u32 end) {
        feeder.feed_until(min(stages, feeder.settled()));
        await_earlier_kernels();
        feeder.feed_until(end);
    };
#if HOPPER
    if (warp == TEAMS * PARTS) {
        if (is_elected()) feed_around_turn(NONE);
        return;
    }
    await_earlier_kernels();
#else
    feed_around_turn(stages);
#endif

    TeamMemory& shared = ((TeamMemory*)__cvta_shared_to_generic(swizzled_memory() + stages * Feeder::STAGE_BYTES))[team];
    auto await_team = [&] { asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(32 * PARTS) : "memory"); };
    u32 queries[OWN_STEPS][4];
    block.load_queries(queries, part * OWN_STEPS * 16);
    UNROLL for (u32 k = 0; k < OWN_STEPS; k++) {
        shared.queries[part * OWN_STEPS + k][lane] = {queries[k][0], queries[k][1], queries[k][2], queries[k][3]};
    }
    await_team();

    u32 stages_read = 0;
    auto read_stage = [&](auto read) {
        if (!HOPPER) feeder.feed_until(stages_read++ + stages);
        ring.await_full();
        __syncwarp();
        if (has_lines) read(swizzled_memory() + ring.stage * Feeder::STAGE_BYTES);
        ring.release(lane == 0);
        ring.advance();
    };
    Softmax<HEAD_DIM / PARTS> result, segment;
    u32 weights[4][4];
    for (u32 i = 0; i <= block.count; i++) {
        if (i < block.count) {
            float own[32 / PARTS] = {};
            ROLLED for (u32 first = 0; first < HEAD_DIM; first += STAGE_WIDTH) read_stage([&](u32 keys) {
                UNROLL for (u32 k = 0; k < STAGE_WIDTH / 16; k += 2) {
                    const uint4 q = (shared.queries + first / 16)[k][lane], next = (shared.queries + first / 16)[k + 1][lane];
                    const u32 steps[2][4] = {{q.x, q.y, q.z, q.w}, {next.x, next.y, next.z, next.w}};
                    score_steps(own, steps, keys, part * 64 / PARTS, 16 * k);
                }
            });
            UNROLL for (u32 n = 0; n < 8 / PARTS; n++) {
                shared.scores[part * 8 / PARTS + n][lane] = {own[4 * n], own[4 * n + 1], own[4 * n + 2], own[4 * n + 3]};
            }
        }
        if (i > 0) {
            UNROLL for (u32 run = 0; run < STAGES_A_TILE; run++) {
                read_stage([&](u32 values) { add_values<RUN>(segment.sums + run * RUN / 2, weights, values, part * RUN); });
            }
            if (i == block.count || block.starts_segment(i)) result.fold(segment);
        }
        if (i < block.count && has_lines) {
            float scores[32], fades[2];
            await_team();
            UNROLL for (u32 n = 0; n < 8; n++) {
                const float4 four = shared.scores[n][lane];
                scores[4 * n] = four.x, scores[4 * n + 1] = four.y, scores[4 * n + 2] = four.z, scores[4 * n + 3] = four.w;
            }
            await_team();
            block.hide_unseen(scores, i);
            segment.weigh(scores, attention.scale, fades);
            segment.fade(fades);
            narrow_weights(scores, weights);
        }
    }
    block.store<RUN, STAGE_WIDTH>(result, part * RUN, block.sinks());
}

// One team of four warps.
KERNEL __launch_bounds__(128 + 32 * HOPPER) attend_wide_head(const __grid_constant__ Attention attention) {
    attend_in_teams<1, 4>(attention);
}

#if !HOPPER
// Eight warps, in teams as small as their registers allow.
KERNEL __launch_bounds__(256) attend_wide_head_in_bulk(const __grid_constant__ Attention attention) {
    attend_in_teams<8 * SLICE / HEAD_DIM, HEAD_DIM / SLICE>(attention);
}
#endif

#endif
