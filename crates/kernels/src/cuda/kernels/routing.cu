// What the kernels for experts share: routing, and what becomes of a product's sums.
//
// A *pair* is a row with one of its experts, and has the number `row * top_k + rank`. Activations on the way are stored
// by pair. An expert's *group* lists its pairs in the order in which they happened to arrive, which changes no bit.

// What a pair's expert gives. f16 lacks the range for it.
#if defined(FORMAT_BF16)
typedef Element Output;
DEVICE u32 two_outputs(float a, float b) { return narrow_pair(a, b); }
DEVICE float4 load_four(const Output* from) {
    const uint2 bits = *(const uint2*)from;
    return {widen((Element)bits.x), widen((Element)(bits.x >> 16)), widen((Element)bits.y), widen((Element)(bits.y >> 16))};
}
#else
typedef float Output;
DEVICE u64 two_outputs(float a, float b) { return __float_as_uint(a) | (u64)__float_as_uint(b) << 32; }
DEVICE float4 load_four(const Output* from) { return *(const float4*)from; }
#endif

// Under an `if`, the compiler would work each value out in a branch of its own, one after another.
#define STORE_IF(Value, BITS, CONSTRAINT)                                                     \
    DEVICE void store_if(bool is_wanted, void* to, Value value) {                             \
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b" BITS " [%1], %2; }" \
                     ::"r"((u32)is_wanted), "l"(to), CONSTRAINT(value) : "memory");           \
    }
STORE_IF(u16, "16", "h")
STORE_IF(u32, "32", "r")
STORE_IF(float, "32", "f")
STORE_IF(u64, "64", "l")

template <class Pair> struct Groups {
    u32* sizes;
    Pair* pairs;
    // The most pairs in a group.
    u32 capacity;

    DEVICE Pair* of(u32 expert) const { return pairs + (u64)expert * capacity; }
    DEVICE void join(u32 expert, u32 pair) const { of(expert)[checked(atomicAdd(sizes + expert, 1), capacity)] = pair; }
};

// Lane `rank` of a warp holds the row's expert of that rank.
struct Choice {
    u32 expert;
    float logit;
};

// Orders logits as unsigned numbers, with NaN above all and both zeros alike. No key is 0.
DEVICE u32 key_of(float logit) {
    const u32 bits = __float_as_uint(logit + 0.0f);
    return logit != logit ? 0xffffffff : bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float logit_of(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// Mirrors `Router` in experts/parameters.rs. A whole warp calls its functions, for one row.
struct Router {
    const float* logits;
    const float* scales;
    // How many of the rows are not padding. It is in memory because one graph serves several row counts.
    const u32* live_rows;
    // One for each pair.
    float* weights;
    // All are empty between one layer and the next.
    Groups<u32> groups;
    u32 stride, count, top_k, renormalize;

    // Two counters follow the groups' sizes, one for each product. See `WorkList`.
    DEVICE u32* works_taken() const { return groups.sizes + count; }

    // From L2, because a kernel may read them before its turn.
    DEVICE float logit(u32 row, u32 expert) const { return __ldcg(logits + (u64)row * stride + expert); }

    template <u32 PER_LANE> DEVICE Choice choose_among(u32 row) const {
        const u32 lane = threadIdx.x % 32;
        u32 keys[PER_LANE];
        UNROLL for (u32 i = 0; i < PER_LANE; i++) keys[i] = key_of(logit(row, min(32 * i + lane, count - 1)));
        UNROLL for (u32 i = 0; i < PER_LANE; i++) keys[i] = 32 * i + lane < count ? keys[i] : 0;
        Choice choice = {};
        ROLLED for (u32 rank = 0; rank < top_k; rank++) {
            u32 own_key = 0, own_expert = 0;
            UNROLL for (u32 i = 0; i < PER_LANE; i++) {
                if (keys[i] > own_key) own_key = keys[i], own_expert = 32 * i + lane;
            }
            const u32 key = __reduce_max_sync(WHOLE_WARP, own_key);
            const u32 expert = __reduce_min_sync(WHOLE_WARP, own_key == key ? own_expert : NONE);
            UNROLL for (u32 i = 0; i < PER_LANE; i++) keys[i] = 32 * i + lane == expert ? 0 : keys[i];
            if (lane == rank) choice = {expert, logit_of(key)};
        }
        return choice;
    }

    DEVICE Choice choose(u32 row) const { return count <= 128 ? choose_among<4>(row) : choose_among<MAX_EXPERTS / 32>(row); }

    // Writes the row's routes to memory. If its highest logit is not finite, all its weights are NaN.
    DEVICE void record(u32 row, Choice choice) const {
        const u32 lane = threadIdx.x % 32;
        const float highest = __shfl_sync(WHOLE_WARP, choice.logit, 0);
        const float own = lane < top_k ? expf(choice.logit - highest) : 0.0f;
        float total = renormalize ? own : 0.0f;
        for (u32 expert = lane; expert < count && !renormalize; expert += 32) total += expf(logit(row, expert) - highest);
        total = warp_sum(total);
        if (lane >= top_k) return;
        weights[row * top_k + lane] = own / total * scales[choice.expert];
        groups.join(choice.expert, row * top_k + lane);
    }
};

// One of a layer's two products. Mirrors `Product` in experts/parameters.rs.
//
// An expert's matrix is a run of tiles, and a tile is 8 *couples* of rows: a gate and its up, or two neighbouring rows
// of `down`. The first rows of the couples come first, so that a lane of a tensor core gets both sums of a couple.
struct Product {
    const char* weights;
    // Two for each couple, or null.
    const float2* biases;
    // The layer's rows if the product is gated, and otherwise those that the gated one wrote for each pair.
    const Element* x;
    void* out;
    // Of one expert.
    u32 tiles, tile_bytes;
    u32 inner, out_row_bytes;
    u32 is_gated;
    Gating gating;

    DEVICE u64 tile_index(u32 expert, u32 tile) const { return (u64)expert * tiles + tile; }
    DEVICE u32 x_row(u32 pair, u32 top_k) const { return is_gated ? pair / top_k : pair; }
    DEVICE float2 bias(u32 expert, u32 couple) const { return biases ? biases[8 * tile_index(expert, 0) + couple] : float2{}; }

    // These two give a function that takes a pair and its two sums of this couple, and stores what they come to.
    template <class Gated> DEVICE auto store_gated(u32 couple, float2 bias, Gated gated) const {
        return [=, column = (Element*)out + couple, row_bytes = out_row_bytes](u32 pair, float gate, float up, bool is_wanted) {
            store_if(is_wanted, (char*)column + (u64)pair * row_bytes, narrow(gated(gate + bias.x, up + bias.y)));
        };
    }

    DEVICE auto store_outputs(u32 couple, float2 bias) const {
        return [=, column = (Output*)out + 2 * couple, row_bytes = out_row_bytes](u32 pair, float first, float second, bool is_wanted) {
            store_if(is_wanted, (char*)column + (u64)pair * row_bytes, two_outputs(first + bias.x, second + bias.y));
        };
    }
};
