// The steps of selection.rs for one position of all chains. A block takes a tile of columns, and the block that ends
// last merges the tiles' candidates and draws.

// A thread has several columns, because reading the embeddings from shared memory takes longer than using them once.
constexpr u32 OWN = TILE / THREADS;
// The chains that are ranked at once, and the warps that each of them gets.
constexpr u32 GROUP = 4, TEAM = THREADS / 32 / GROUP;

// These mirror the types of selector.rs and selection.rs.
struct Chain {
    float temperature;
    u32 anchor, seed[2], choice, position, by_ticket, round[2];
};

struct Drawn {
    u32 token, candidates[32], tickets[32];
};

struct Call {
    // Tile by tile: for each eight elements of the rank, those of every column.
    const uint4* columns;
    const u16* embeddings;
    const uint2* tiles;
    const u32* tokens;
    const float* logits;
    const Chain* chains;
    // By chain: the last token, and each tile's candidates, best first.
    u32* previous;
    u32* candidates;
    u32* tiles_done;
    Drawn* drawn;
    u32 rank, embedding_count, stride, chain_count, block_rows, first_row, index, depth;
};

DEVICE float rounded(float x) { return widen(narrow(x)); }

// Rises with a bf16 value. NaN counts as +infinity.
DEVICE u32 order_of(float x) {
    u32 bits = __float_as_uint(fminf(x, INFINITY) + 0.0f) >> 16;
    return bits >> 15 ? bits ^ 0xffff : bits | 0x8000;
}

DEVICE float value_of(u32 order) { return widen(order >> 15 ? order ^ 0x8000 : order ^ 0xffff); }

// A value and its index among at most 65,536, as a number that rises with the value and then as the index falls.
// Ranking 32 bits takes a quarter of the instructions that 64 would. 0 stands for none.
DEVICE u32 key_of(u32 order, u32 index) { return order << 16 | (0xffff - index); }
DEVICE u32 index_of(u32 key) { return 0xffff - (key & 0xffff); }

// The last stages of a bitonic sort within runs of `run` lanes.
DEVICE u32 settle(u32 key, u32 run, bool falling) {
    UNROLL for (u32 distance = run / 2; distance; distance /= 2) {
        u32 other = __shfl_xor_sync(WHOLE_WARP, key, distance);
        key = ((threadIdx.x & distance) == 0) == falling ? max(key, other) : min(key, other);
    }
    return key;
}

DEVICE u32 sort_falling(u32 key) {
    UNROLL for (u32 run = 2; run <= 32; run *= 2) key = settle(key, run, (threadIdx.x % 32 & run) == 0);
    return key;
}

// The best keys of COUNT falling lists. The merges form a tree, so that their shuffles overlap.
template <u32 COUNT, class Read> DEVICE u32 best_of(u32 first, bool falling, Read read) {
    if constexpr (COUNT == 1) {
        return read(first, falling ? threadIdx.x % 32 : 31 - threadIdx.x % 32);
    } else {
        return settle(max(best_of<COUNT / 2>(first, true, read), best_of<COUNT / 2>(first + COUNT / 2, false, read)), 32, falling);
    }
}

// The best keys of `count` falling lists, for each chain of a group. They end up in the first warp of its team.
template <u32 AT_ONCE, class Read> DEVICE u32 merge_lists(u32 count, bool active, u32 (*merged)[32], Read read) {
    const u32 warp = threadIdx.x / 32;
    u32 best = 0;
    ROLLED for (u32 first = warp % TEAM * AT_ONCE; active && first < count; first += TEAM * AT_ONCE) {
        const u32 rising = best_of<AT_ONCE>(first, false, [&](u32 list, u32 at) { return read(min(list, count - 1), at) * (list < count); });
        best = settle(max(best, rising), 32, true);
    }
    __syncthreads();
    merged[warp][threadIdx.x % 32] = best;
    __syncthreads();
    return active && warp % TEAM == 0 ? best_of<TEAM>(warp, true, [&](u32 list, u32 at) { return merged[list][at]; }) : 0;
}

// Steps 2 and 4, by a warp whose lanes hold the candidates, best first.
DEVICE void draw(const Call& call, u32 chain_index, u32 key) {
    const Chain chain = call.chains[chain_index];
    const u32 lane = threadIdx.x % 32, position = chain.position + call.index;
    const u32 in_tile = index_of(__ldcg(call.candidates + chain_index * gridDim.x * 32 + index_of(key)));
    const u32 token = call.tokens[call.tiles[index_of(key) / 32].x + in_tile];
    const float x = value_of(key >> 16), highest = __shfl_sync(WHOLE_WARP, x, 0);
    const bool sampled = chain.temperature != 0 && isfinite(highest);
    const float score = sampled ? (x - highest) / chain.temperature : 0;
    u32 tickets = 0;
    if (sampled) {
        const float weight = (float)exp((double)score);
        double total = 0;
        UNROLL for (u32 i = 0; i < 32; i++) total += (double)__shfl_sync(WHOLE_WARP, weight, i);
        tickets = (u32)(0x1p24 * (double)weight / total);
        const u32 rest = (1 << 24) - __reduce_add_sync(WHOLE_WARP, tickets);
        if (lane == 0) tickets += rest;
    }
    u32 place = 0, earlier_tickets = 0;
    UNROLL for (u32 i = 0; i < 32; i++) {
        const u32 other = __shfl_sync(WHOLE_WARP, token, i), others_tickets = __shfl_sync(WHOLE_WARP, tickets, i);
        if (other < token) place++, earlier_tickets += others_tickets;
    }

    bool wins = lane == 0;
    if (sampled && chain.by_ticket) {
        const u32 ticket = philox(chain.seed, {chain.round[0], chain.round[1], position, 0x50503301}).x & 0xffffff;
        wins = earlier_tickets <= ticket && ticket < earlier_tickets + tickets;
    } else if (sampled) {
        const float noisy = score + gumbel(philox(chain.seed, {token / 4, position, chain.choice, 0}), token);
        float most = noisy;
        UNROLL for (u32 distance = 16; distance; distance /= 2) most = fmaxf(most, __shfl_xor_sync(WHOLE_WARP, most, distance));
        wins = noisy == most;
    }
    const u32 winner = __reduce_min_sync(WHOLE_WARP, wins ? token : NONE);

    Drawn& drawn = call.drawn[chain_index * call.depth + call.index];
    drawn.candidates[place] = token;
    drawn.tickets[place] = tickets;
    if (lane == 0) {
        drawn.token = isfinite(highest) ? winner : highest > 0 ? NOT_FINITE : NOTHING_ALLOWED;
        call.previous[chain_index] = isfinite(highest) ? winner : 0;
    }
}

// This thread's columns of the matrix, eight elements of the rank at a time.
struct Columns {
    const uint4* first;

    DEVICE void load(uint4 (&loaded)[OWN], u32 eight) const {
        UNROLL for (u32 own = 0; own < OWN; own++) {
            const uint4* from = first + eight * TILE + own * THREADS;
#if HOPPER
            // A matrix larger than L2 would push itself out. This much of it stays there for the next position.
            constexpr u32 KEPT_BYTES = 20 << 20;
            const u64 policy = eight * 16 * TILE * gridDim.x < KEPT_BYTES ? EVICT_NORMALLY : EVICT_FIRST;
            uint4& to = loaded[own];
            asm("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "l"(from), "l"(policy));
#else
            loaded[own] = __ldg(from);
#endif
        }
    }
};

// Goes on with a sum, over four elements of an embedding and two pairs of a column.
DEVICE float add_four(float sum, float4 e, u32 a, u32 b) {
    sum = fmaf(e.x, __uint_as_float(a << 16), sum);
    sum = fmaf(e.y, __uint_as_float(a & 0xffff0000), sum);
    sum = fmaf(e.z, __uint_as_float(b << 16), sum);
    return fmaf(e.w, __uint_as_float(b & 0xffff0000), sum);
}

template <u32 CHAINS> DEVICE void select(const Call& call) {
    // The rank is padded to a multiple of 64, and so of the elements that are loaded together.
    constexpr u32 IN_FLIGHT = CHAINS > 4 ? 2 : 4;
    __shared__ union {
        float4 embeddings[CHAINS][MAX_RANK / 4];
        struct {
            u32 keys[GROUP][TILE];
            u32 merged[GROUP * TEAM][32];
        } sorted;  // NVRTC 12.6 and earlier refuse a struct without a name here.
    } scratch;
    __shared__ bool is_last;
    const u32 thread = threadIdx.x, lane = thread % 32, team = thread / 32 / TEAM, eights = call.rank / 8;
    const bool leads = thread / 32 % TEAM == 0;
    const Columns columns = {call.columns + (u64)blockIdx.x * eights * TILE + thread};

    // The matrix starts to arrive while the position before is still being drawn.
    admit_next_kernel();
    const uint2 tile = call.tiles[blockIdx.x];
    uint4 loaded[IN_FLIGHT][OWN] = {};
    UNROLL for (u32 i = 0; i < IN_FLIGHT && eights > 0; i++) columns.load(loaded[i], i);
    await_earlier_kernels();

    for (u32 i = thread; i < CHAINS * call.rank; i += THREADS) {
        const u32 chain = i / call.rank, source = min(chain, call.chain_count - 1), k = i % call.rank;
        const u32 previous = call.index ? __ldcg(call.previous + source) : call.chains[source].anchor;
        ((float*)scratch.embeddings[chain])[k] = widen(call.embeddings[(u64)checked(previous, call.embedding_count) * call.rank + k]);
    }
    __syncthreads();

    float sums[CHAINS][OWN] = {};
    ROLLED for (u32 first = 0; first < eights; first += IN_FLIGHT) {
        UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
            UNROLL for (u32 chain = 0; chain < CHAINS; chain++) {
                const float4* e = scratch.embeddings[chain] + 2 * (first + i);
                UNROLL for (u32 own = 0; own < OWN; own++) {
                    const uint4 w = loaded[i][own];
                    sums[chain][own] = add_four(add_four(sums[chain][own], e[0], w.x, w.y), e[1], w.z, w.w);
                }
            }
            if (first + IN_FLIGHT < eights) columns.load(loaded[i], first + IN_FLIGHT + i);
        }
    }

    u32 keys[CHAINS][OWN];
    UNROLL for (u32 i = 0; i < CHAINS * OWN; i++) {
        const u32 chain = i / OWN, own = i % OWN, column = own * THREADS + thread;
        const bool exists = chain < call.chain_count && column < tile.y;
        const u64 row = chain * call.block_rows + call.first_row + call.index;
        const float logit = exists ? call.logits[row * call.stride + tile.x + column] : 0;
        keys[chain][own] = exists ? key_of(order_of(rounded(rounded(logit) + rounded(sums[chain][own]))), column) : 0;
    }
    UNROLL for (u32 first = 0; first < CHAINS; first += GROUP) {
        __syncthreads();
        UNROLL for (u32 i = 0; i < GROUP && first + i < CHAINS; i++) {
            UNROLL for (u32 own = 0; own < OWN; own++) scratch.sorted.keys[i][own * THREADS + thread] = sort_falling(keys[first + i][own]);
        }
        __syncthreads();
        const bool active = first + team < call.chain_count;
        auto read = [&](u32 list, u32 at) { return scratch.sorted.keys[team][32 * list + at]; };
        const u32 best = merge_lists<TILE / 32 / TEAM>(TILE / 32, active, scratch.sorted.merged, read);
        if (active && leads) call.candidates[((u64)(first + team) * gridDim.x + blockIdx.x) * 32 + lane] = best;
    }

    __threadfence();
    __syncthreads();
    // The count wraps to zero, ready for the next launch.
    if (thread == 0) is_last = atomicInc(call.tiles_done, gridDim.x - 1) == gridDim.x - 1;
    __syncthreads();
    if (!is_last) return;
    __threadfence();
    for (u32 chain = team; chain - team < call.chain_count; chain += GROUP) {
        const bool active = chain < call.chain_count;
        // Equal values stand in the order of their columns, so a candidate's place in these lists can break ties.
        const u32 best = merge_lists<16>(gridDim.x, active, scratch.sorted.merged, [&](u32 list, u32 at) {
            const u32 key = __ldcg(call.candidates + (chain * gridDim.x + list) * 32 + at);
            return key ? key_of(key >> 16, 32 * list + at) : 0;
        });
        if (active && leads) draw(call, chain, best);
    }
}

#define SELECT(CHAINS) KERNEL __launch_bounds__(THREADS, 1) select_##CHAINS(const Call call) { select<CHAINS>(call); }
SELECT(1) SELECT(2) SELECT(4) SELECT(8) SELECT(16)
