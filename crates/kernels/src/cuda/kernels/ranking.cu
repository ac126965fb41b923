// The ranking of a row's tokens, without a sort. All sums are integers, so their order is free.

constexpr u64 LAST_RANK = ~0ull;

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

    // This block's part of a whole row.
    DEVICE Row part() const {
        const u32 share = (size / gridDim.y + 4) / 4 * 4;
        return {logits, min(size, share * (blockIdx.y + 1)), share * blockIdx.y};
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
};

// Some of a row's tokens, by their ranks.
struct Shortlist {
    const u64* ranks;
    u32 size;

    template <u32 = 1, class Visit> DEVICE void each(Visit visit) const {
        for (u32 i = threadIdx.x; i < size; i += THREADS) visit(logit_of(ranks[i]), (u32)ranks[i]);
    }

    // Its first rank, or with `flip` of all ones its last.
    DEVICE u64 end(u64 flip) const {
        u64 end = LAST_RANK;
        each([&](float logit, u32 token) { end = min(end, rank_of(logit, token) ^ flip); });
        return block_min(end) ^ flip;
    }
};

// One sum for each thread, in shared memory, which adds 32 bits natively and 64 only in a loop.
struct Bins {
    u32 low_words[THREADS], high_words[THREADS];

    DEVICE void clear() { low_words[threadIdx.x] = high_words[threadIdx.x] = 0; }
    DEVICE u64 own() const { return (u64)high_words[threadIdx.x] << 32 | low_words[threadIdx.x]; }

    DEVICE void add(u32 bin, u64 amount) {
        const u32 word = amount, upper = (amount >> 32) + (atomicAdd(&low_words[bin], word) + word < word);
        if (upper) atomicAdd(&high_words[bin], upper);
    }
};

// Not a part of the template below, each of whose uses would have its own.
struct CutMemory {
    u32 counts[THREADS];
    Bins bins;

    static DEVICE CutMemory& get() {
        __shared__ CutMemory memory;
        return memory;
    }
};

// Cuts the ranks `low` to `high` after the shortest head whose `measure`, added to `before`, reaches `needed(total)`, and
// returns the last rank that stays. Each pass spreads the range over the bins, and goes on in the one where the cut lies.
template <class Tokens, class Measure, class Needed>
DEVICE u64 cut(const Tokens& tokens, u64 low, u64 high, u64 before, Measure measure, Needed needed) {
    u32* counts = CutMemory::get().counts;
    Bins& bins = CutMemory::get().bins;
    double goal = -1;
    while (true) {
        const u32 shift = max(0, 54 - __clzll(high - low));
        counts[threadIdx.x] = 0;
        bins.clear();
        __syncthreads();
        tokens.template each<2>([&](float logit, u32 token) {
            const u64 offset = rank_of(logit, token) - low, amount = offset <= high - low ? measure(logit) : 0;
            if (amount == 0) return;
            bins.add(offset >> shift, amount);
            atomicAdd(&counts[offset >> shift], 1);
        });
        __syncthreads();
        const u32 count = counts[threadIdx.x];
        const u64 own = bins.own(), reached = before + running_sum(own);
        if (goal < 0) goal = needed(block_sum(own));
        const u64 found = block_min(count && (double)reached >= goal ? (u64)threadIdx.x << 32 | count : LAST_RANK);
        if (found == LAST_RANK) return high;
        low += found >> 32 << shift;
        high = low + min(high - low, (1ull << shift) - 1);
        if ((u32)found == 1) return high;
        before = block_sum(threadIdx.x == found >> 32 ? reached - own : 0);
    }
}

template <class Tokens> DEVICE u64 cut_after(const Tokens& tokens, u64 low, u64 high, u32 count) {
    return cut(tokens, low, high, 0, [](float) { return 1ull; }, [&](u64) { return (double)count; });
}
