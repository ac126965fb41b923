// The steps of sampling.rs without a sort. One block takes one row, after several have found its best token and its
// total weight. All sums are integers, so their order is free.

constexpr u32 THREADS = 1024;
constexpr u64 LAST_RANK = ~0ull;

// These mirror the types of sampler.rs, sampling.rs and selection.rs.
struct Request {
    float temperature, top_p, min_p;
    u32 top_k, seed[2], choice, position, first_adjustment, adjustments, mask, forced, logprobs, draft;
    float repetition, frequency, presence;
    u32 sequence_id, ahead;
};

struct Adjustment {
    u32 token;
    float penalty, bias;
    u32 generated;
};

struct Drawn {
    u32 token, candidates[32], tickets[32];

    DEVICE double probability(u32 of) const {
        u32 at = 0;
        UNROLL for (u32 step = 16; step; step /= 2) at += candidates[at + step] <= of ? step : 0;
        return candidates[at] == of ? tickets[at] * 0x1p-24 : 0;
    }
};

struct Outcome {
    u32 token, counted;
    float logprob;
    u32 listed;
    u32 top_tokens[MAX_TOP_LOGPROBS];
    float top_logprobs[MAX_TOP_LOGPROBS];
};

// A token's place in the ranking as a number: it rises as the logit falls, and then with the id.
DEVICE u64 rank_of(float logit, u32 token) {
    u32 bits = __float_as_uint(logit + 0.0f);
    return (u64)(bits >> 31 ? bits : bits ^ 0x7fffffff) << 32 | token;
}

DEVICE float logit_of(u64 rank) {
    u32 bits = rank >> 32;
    return __uint_as_float(bits >> 31 ? bits : bits ^ 0x7fffffff);
}

DEVICE u64 weight(float z) { return (u64)(expf(z) * 0x1p40f); }

// Combines `x` over the threads up to this one, or over all of them.
template <bool WHOLE_BLOCK, class Combine> DEVICE u64 scan(u64 x, Combine combine) {
    __shared__ u64 warps[32];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    auto scan_warp = [&](u64 value) {
        UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
            u64 earlier = __shfl_up_sync(WHOLE_WARP, value, distance);
            if (lane >= distance) value = combine(value, earlier);
        }
        return value;
    };
    x = scan_warp(x);
    __syncthreads();
    if (lane == 31) warps[warp] = x;
    __syncthreads();
    u64 earlier = __shfl_sync(WHOLE_WARP, scan_warp(warps[lane]), WHOLE_BLOCK ? 31 : warp - 1);
    return WHOLE_BLOCK ? earlier : warp ? combine(x, earlier) : x;
}

DEVICE u64 block_min(u64 x) { return scan<true>(x, [](u64 a, u64 b) { return min(a, b); }); }
DEVICE u64 block_sum(u64 x) { return scan<true>(x, [](u64 a, u64 b) { return a + b; }); }
DEVICE u64 running_sum(u64 x) { return scan<false>(x, [](u64 a, u64 b) { return a + b; }); }

struct Row {
    const float* logits;
    // It holds the tokens from `start`, a multiple of four, up to `size`.
    u32 size, start = 0;

    // This block's part of its row.
    static DEVICE Row part(const float* logits, u32 size, u32 stride) {
        const u32 share = (size / gridDim.y + 4) / 4 * 4;
        return {logits + (u64)blockIdx.x * stride, min(size, share * (blockIdx.y + 1)), share * blockIdx.y};
    }

    // Calls `visit(logit, token)` on this thread's tokens, in rising order and in runs of four.
    template <u32 IN_FLIGHT = 4, class Visit> DEVICE void each(Visit visit) const {
        u32 first = start + 4 * threadIdx.x;
        for (; first + 4 * THREADS * (IN_FLIGHT - 1) + 4 <= size; first += 4 * THREADS * IN_FLIGHT) {
            float4 runs[IN_FLIGHT];
            UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) runs[i] = *(const float4*)(logits + first + 4 * THREADS * i);
            UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
                u32 token = first + 4 * THREADS * i;
                visit(runs[i].x, token), visit(runs[i].y, token + 1), visit(runs[i].z, token + 2), visit(runs[i].w, token + 3);
            }
        }
        for (; first < size; first += 4 * THREADS) {
            for (u32 token = first; token < min(first + 4, size); token++) visit(logits[token], token);
        }
    }

    // The rank of the best token. NaN counts as +infinity.
    DEVICE u64 first() const {
        float best = -INFINITY;
        u32 best_token = 0;
        each([&](float logit, u32 token) {
            logit = fminf(logit, INFINITY);
            if (logit > best) best = logit, best_token = token;
        });
        return block_min(rank_of(best, best_token));
    }

    // Cuts the ranks `low` to `high` after the shortest head whose `measure` reaches `needed(total)`, and returns the
    // last rank that stays. Each pass spreads the range over one bin a thread, and goes on in the bin where the cut lies.
    template <class Measure, class Needed> DEVICE u64 cut(u64 low, u64 high, Measure measure, Needed needed) const {
        __shared__ u32 counts[THREADS], low_words[THREADS], high_words[THREADS];
        u64 before = 0;
        double goal = -1;
        while (true) {
            const u32 shift = max(0, 54 - __clzll(high - low));
            counts[threadIdx.x] = low_words[threadIdx.x] = high_words[threadIdx.x] = 0;
            __syncthreads();
            each<2>([&](float logit, u32 token) {
                u64 offset = rank_of(logit, token) - low;
                u64 amount = offset <= high - low ? measure(logit) : 0;
                if (amount == 0) return;
                // Shared memory adds 32 bits natively, and 64 only in a loop.
                u32 bin = offset >> shift, word = amount;
                u32 upper = (amount >> 32) + (atomicAdd(&low_words[bin], word) + word < word);
                if (upper) atomicAdd(&high_words[bin], upper);
                atomicAdd(&counts[bin], 1);
            });
            __syncthreads();
            const u32 count = counts[threadIdx.x];
            const u64 own = (u64)high_words[threadIdx.x] << 32 | low_words[threadIdx.x], reached = before + running_sum(own);
            if (goal < 0) goal = needed(block_sum(own));
            const u64 found = block_min(count && (double)reached >= goal ? (u64)threadIdx.x << 32 | count : LAST_RANK);
            if (found == LAST_RANK) return high;
            low += found >> 32 << shift;
            high = low + min(high - low, (1ull << shift) - 1);
            if ((u32)found == 1) return high;
            before = block_sum(threadIdx.x == found >> 32 ? reached - own : 0);
        }
    }

    DEVICE u64 cut_after(u64 first, u32 count) const {
        return cut(first, LAST_RANK, [](float) { return 1ull; }, [&](u64) { return (double)count; });
    }
};

// Steps 4 to 6, after the ratio test if there is a draft to `test`.
DEVICE u32 draw(Row row, const Request& request, const Drawn* test, u64 first) {
    const float best = logit_of(first);
    auto score = [&](float logit) { return (logit - best) / request.temperature; };
    u64 last = LAST_RANK;
    if (request.top_k > 0 && request.top_k < row.size) last = row.cut_after(first, request.top_k);
    if (request.top_p < 1.0f) {
        last = row.cut(first, last, [&](float logit) { return weight(score(logit)); },
                       [&](u64 total) { return (double)request.top_p * (double)total; });
    }
    auto is_kept = [&](float logit, u32 token) {
        if (rank_of(logit, token) > last) return false;
        float z = score(logit);
        return z > -NOISE_RANGE && !(request.min_p > 0 && token != (u32)first && expf(z) < request.min_p);
    };

    __shared__ Drawn draft;
    double total = 0;
    if (test) {
        if (threadIdx.x < sizeof(Drawn) / 4) ((u32*)&draft)[threadIdx.x] = ((const u32*)test)[threadIdx.x];
        u64 own = 0;
        row.each<2>([&](float logit, u32 token) { own += is_kept(logit, token) ? weight(score(logit)) : 0; });
        total = block_sum(own);
        const float logit = row.logits[draft.token];
        const double p = is_kept(logit, draft.token) ? weight(score(logit)) / total : 0;
        const double uniform = (philox(request.seed, {0, request.position, request.choice, 1}).x + 0.5) * 0x1p-32;
        if (uniform * draft.probability(draft.token) < p) return draft.token;
    }

    u64 winner = first | LAST_RANK << 32;
    u32 run = NONE;
    uint4 noise = {};
    row.each<2>([&](float logit, u32 token) {
        if (!is_kept(logit, token)) return;
        float z = score(logit);
        const double q = test ? draft.probability(token) : 0;
        if (q > 0) z += logf((float)fmax(1 - q / (weight(z) / total), 0.0));
        if (z == -INFINITY) return;
        if (run != token / 4) run = token / 4, noise = philox(request.seed, {run, request.position, request.choice, 0});
        winner = min(winner, rank_of(z + gumbel(noise, token), token));
    });
    return (u32)block_min(winner);
}

// Step 2, on a copy of the row. The host's adjustments do not know of the `earlier` sampled tokens.
DEVICE Row adjusted(Row row, const Request& request, const u32* lists, const u32* earlier, u32 count, float* copy) {
    __shared__ Adjustment recent[MAX_SEQUENCE_ROWS];
    auto apply = [&](Adjustment a) {
        float logit = row.logits[checked(a.token, row.size)];
        copy[a.token] = fminf((logit > 0 ? logit / a.penalty : logit * a.penalty) + a.bias, 0x1.fffffep127f);
    };
    row.each([&](float logit, u32 token) { copy[token] = logit; });
    if (threadIdx.x < count) recent[threadIdx.x] = {earlier[threadIdx.x], 1, 0, 0};
    __syncthreads();
    for (u32 i = threadIdx.x; i < request.adjustments; i += THREADS) {
        Adjustment a = ((const Adjustment*)(lists + request.first_adjustment))[i];
        apply(a);
        for (u32 j = 0; j < count; j++) {
            if (recent[j].token == a.token) recent[j].bias = a.bias, recent[j].generated = a.generated;
        }
    }
    __syncthreads();
    if (threadIdx.x < count) {
        Adjustment a = recent[threadIdx.x];
        a.penalty = request.repetition;
        for (u32 j = 0; j < count; j++) {
            if (recent[j].token != a.token) continue;
            a.bias -= a.generated ? request.frequency : request.frequency + request.presence;
            a.generated = 1;
        }
        apply(a);
    }
    __syncthreads();
    // Each lane fetches one word of the mask, and the warp applies the 32 in turn.
    const u32 lane = threadIdx.x % 32;
    for (u32 word = threadIdx.x - lane; request.mask != NONE && 32 * word < row.size; word += THREADS) {
        u32 own = 32 * (word + lane) < row.size ? lists[request.mask + word + lane] : 0;
        for (u32 i = 0; i < 32; i++) {
            u32 token = 32 * (word + i) + lane, allowed = __shfl_sync(WHOLE_WARP, own, i) >> lane & 1;
            if (token < row.size && !allowed) copy[token] = -INFINITY;
        }
    }
    __syncthreads();
    return {copy, row.size};
}

// What the parts of a row hold.
struct Survey {
    u64 firsts[MAX_PARTS], weights[MAX_PARTS];

    DEVICE u64 first(u32 parts) const { return block_min(firsts[min(threadIdx.x, parts - 1)]); }
    DEVICE u64 total(u32 parts) const { return block_sum(threadIdx.x < parts ? weights[threadIdx.x] : 0); }
};

KERNEL __launch_bounds__(THREADS) rank_parts(const float* logits, u32 size, u32 stride, Survey* surveys) {
    take_turn();
    const u64 first = Row::part(logits, size, stride).first();
    if (threadIdx.x == 0) surveys[blockIdx.x].firsts[blockIdx.y] = first;
}

KERNEL __launch_bounds__(THREADS) weigh_parts(const float* logits, u32 size, u32 stride, Survey* surveys) {
    take_turn();
    const float best = logit_of(surveys[blockIdx.x].first(gridDim.y));
    u64 total = 0;
    Row::part(logits, size, stride).each([&](float logit, u32) { total += weight(logit - best); });
    total = block_sum(total);
    if (threadIdx.x == 0) surveys[blockIdx.x].weights[blockIdx.y] = total;
}

DEVICE void report_logprobs(Row row, u64 first, u64 total, u32 token, u32 count, Outcome& outcome) {
    __shared__ u64 top[MAX_TOP_LOGPROBS];
    __shared__ u32 listed;
    if (threadIdx.x == 0) listed = 0;
    const double log_total = logit_of(first) + log(total * 0x1p-40);
    if (threadIdx.x == 0) outcome.logprob = row.logits[token] - log_total, outcome.listed = count;
    if (count == 0) return;

    const u64 last = row.cut_after(first, count);
    row.each([&](float logit, u32 token) {
        if (rank_of(logit, token) <= last) top[atomicAdd(&listed, 1)] = rank_of(logit, token);
    });
    __syncthreads();
    if (threadIdx.x < listed) {
        u32 place = 0;
        for (u32 i = 0; i < listed; i++) place += top[i] < top[threadIdx.x];
        outcome.top_tokens[place] = (u32)top[threadIdx.x];
        outcome.top_logprobs[place] = logit_of(top[threadIdx.x]) - log_total;
    }
}

// Records this row's sampled token. The last of the sequence's rows to do so takes those that are accepted.
DEVICE void advance(SequenceProgress& sequence, u32 token, u32* sampled_tokens, Outcome* outcomes) {
    sampled_tokens[blockIdx.x] = token;
    __threadfence();
    // The count wraps to zero, ready for the next step.
    if (atomicInc(&sequence.rows_done, sequence.rows - 1) != sequence.rows - 1) return;
    __threadfence();
    const u32 rows = sequence.rows, first_row = sequence.first_row;
    u32 *draft = sequence.tokens + sequence.accepted, counted = 0;
    do token = __ldcg(sampled_tokens + first_row + counted++);
    while (counted < rows && draft[counted - 1] == token);
    sequence.last = draft[counted - 1] = token;
    sequence.accepted += counted, sequence.lag += rows - counted;
    outcomes[first_row].counted = counted;
}

// `requests`, the `lists` that they point into and `outcomes` lie in pinned host memory.
// The arguments after them serve a multi-step decode.
KERNEL __launch_bounds__(THREADS) sample(const float* logits, u32 size, u32 stride, const Survey* surveys, u32 parts,
                                         const Request* requests, const u32* lists, float* copies, Outcome* outcomes,
                                         SequenceProgress* sequences, u32* sampled_tokens, const Drawn* tests) {
    __shared__ Request request;
    __shared__ const Drawn* test;
    __shared__ const u32* earlier;
    if (threadIdx.x < sizeof(Request) / 4) ((u32*)&request)[threadIdx.x] = ((const u32*)&requests[blockIdx.x])[threadIdx.x];
    __syncthreads();
    take_turn();
    const Row row = {logits + (u64)blockIdx.x * stride, size};
    Outcome& outcome = outcomes[blockIdx.x];
    if (threadIdx.x == 0) test = request.draft == NONE ? nullptr : (const Drawn*)(lists + request.draft);
    if (threadIdx.x == 0 && request.sequence_id != NONE) {
        const SequenceProgress sequence = sequences[request.sequence_id];
        if (request.ahead + 1 < sequence.rows && tests[blockIdx.x].token < size) test = tests + blockIdx.x;
        // From here on it counts the tokens of the earlier steps too.
        request.ahead += sequence.accepted;
        request.position += request.ahead;
        earlier = sequence.tokens;
    }

    const u64 first = surveys[blockIdx.x].first(parts);
    u32 token = request.forced;
    if (logit_of(first) == INFINITY) {
        token = NOT_FINITE;
    } else if (token == NONE) {
        const u32 penalized = request.repetition == 1 && request.frequency == 0 && request.presence == 0 ? 0 : request.ahead;
        const bool plain = request.adjustments == 0 && request.mask == NONE && penalized == 0;
        float* copy = copies + (u64)blockIdx.x * stride;
        const Row allowed = plain ? row : adjusted(row, request, lists, earlier, penalized, copy);
        const u64 first_allowed = plain ? first : allowed.first();
        if (logit_of(first_allowed) == -INFINITY) token = NOTHING_ALLOWED;
        else token = request.temperature == 0 ? (u32)first_allowed : draw(allowed, request, test, first_allowed);
    }
    if (threadIdx.x == 0) outcome.token = token;
    if (threadIdx.x == 0 && request.sequence_id != NONE) {
        advance(sequences[request.sequence_id], token < size ? token : 0, sampled_tokens, outcomes);
    }
    if (token < size && request.logprobs != NONE) {
        report_logprobs(row, first, surveys[blockIdx.x].total(parts), token, min(request.logprobs, size), outcome);
    }
}
