// What the kernels for experts share: routing, and what becomes of a product's sums.
//
// A *pair* is a row with one of its experts, and has the number `row * top_k + rank`. Activations on the way are stored
// by pair. An expert's *group* lists its pairs in the order in which they happened to arrive, which changes no bit.
//
// UNGATED, SIGMOID_SCORES and SHARED_EXPERTS come from `ExpertFeatures` in defines.rs.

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

#if defined(FORMAT_F32)
DEVICE u64 two_elements(float a, float b) { return two_outputs(a, b); }
#else
DEVICE u32 two_elements(float a, float b) { return narrow_pair(a, b); }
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
    // The `key_of` what it was chosen by: its logit, or its score plus its bias.
    u32 key;
};

// Orders logits as unsigned numbers, with NaN above all and both zeros alike. No key is 0.
DEVICE u32 key_of(float logit) {
    const u32 bits = __float_as_uint(logit + 0.0f);
    return logit != logit ? 0xffffffff : bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float logit_of(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

// Within a few units in the last place of an f32, in any format. A true division would cost routing many registers.
DEVICE float routing_sigmoid(float logit) { return __fdividef(1.0f, 1.0f + expf(-logit)); }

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
    // Only for SIGMOID_SCORES.
    const float* choice_bias;
    float epsilon;

    // A shared expert has the last number and the last rank.
    DEVICE u32 routed_count() const { return count - SHARED_EXPERTS; }
    DEVICE u32 routed_top_k() const { return top_k - SHARED_EXPERTS; }

    // Two counters follow the groups' sizes, one for each product. See `WorkList`.
    DEVICE u32* works_taken() const { return groups.sizes + count; }

    // From L2, because a kernel may read them before its turn.
    DEVICE float logit(u32 row, u32 expert) const { return __ldcg(logits + (u64)row * stride + expert); }

    // Chooses among 32 * PER_LANE experts from `first` on, and the `earlier` choice from those before them.
    template <u32 PER_LANE> DEVICE Choice choose_among(u32 row, u32 first, Choice earlier) const {
        const u32 lane = threadIdx.x % 32;
        const auto expert_at = [&](u32 i) { return first + 32 * i + lane; };
        float values[PER_LANE];
        UNROLL for (u32 i = 0; i < PER_LANE; i++) values[i] = logit(row, min(expert_at(i), count - 1));
        if constexpr (SIGMOID_SCORES) {
            UNROLL for (u32 i = 0; i < PER_LANE; i++) values[i] = routing_sigmoid(values[i]) + choice_bias[min(expert_at(i), count - 1)];
        }
        u32 keys[PER_LANE];
        UNROLL for (u32 i = 0; i < PER_LANE; i++) keys[i] = expert_at(i) < routed_count() ? key_of(values[i]) : 0;
        Choice choice = unchosen();
        ROLLED for (u32 rank = 0; rank < routed_top_k(); rank++) {
            Choice own = earlier;
            UNROLL for (u32 i = 0; i < PER_LANE; i++) {
                if (keys[i] > own.key) own = {expert_at(i), keys[i]};
            }
            const u32 key = __reduce_max_sync(WHOLE_WARP, own.key);
            const u32 expert = __reduce_min_sync(WHOLE_WARP, own.key == key ? own.expert : NONE);
            UNROLL for (u32 i = 0; i < PER_LANE; i++) keys[i] = expert_at(i) == expert ? 0 : keys[i];
            if (earlier.expert == expert) earlier.key = 0;
            if (lane == rank) choice = {expert, key};
        }
        return choice;
    }

    // What the lanes after the routed ranks hold. The first of them thereby has the shared expert, if there is one.
    DEVICE Choice unchosen() const { return {routed_count(), 0}; }

    // A decode step waits for this twice in each layer, and its time grows with PER_LANE.
    DEVICE Choice choose(u32 row) const {
        if (routed_count() <= 128) return choose_among<4>(row, 0, unchosen());
        Choice choice = unchosen();
        ROLLED for (u32 first = 0; first < routed_count(); first += 256) choice = choose_among<8>(row, first, choice);
        return choice;
    }

    // If the row's highest logit is not finite, all its weights are NaN.
    DEVICE float softmax_weight(u32 row, Choice choice) const {
        const u32 lane = threadIdx.x % 32;
        const float highest = logit_of(from_first_lane(choice.key));
        const float own = lane < routed_top_k() ? expf(logit_of(choice.key) - highest) : 0.0f;
        float total = renormalize ? own : 0.0f;
        for (u32 expert = lane; expert < routed_count() && !renormalize; expert += 32) total += expf(logit(row, expert) - highest);
        return own / warp_sum(total);
    }

    DEVICE float sigmoid_weight(u32 row, Choice choice) const {
        const float own = threadIdx.x % 32 < routed_top_k() ? routing_sigmoid(logit(row, choice.expert)) : 0.0f;
        return renormalize ? own / (warp_sum(own) + epsilon) : own;
    }

    // Writes the row's routes to memory. A NaN has the first rank, so it always reaches a weight.
    DEVICE void record(u32 row, Choice choice) const {
        const u32 lane = threadIdx.x % 32;
        const float shared_logit = SHARED_EXPERTS ? logit(row, routed_count()) : 0.0f;
        float weight = SIGMOID_SCORES ? sigmoid_weight(row, choice) : softmax_weight(row, choice);
        if (SHARED_EXPERTS && lane == routed_top_k()) weight = routing_sigmoid(shared_logit);
        if (lane >= top_k) return;
        weights[row * top_k + lane] = weight * scales[choice.expert];
        groups.join(choice.expert, row * top_k + lane);
    }
};

// One of a layer's two products. Mirrors `Product` in experts/parameters.rs.
//
// An expert's matrix is a run of tiles, and a tile is 8 *couples* of rows: a gate and its up, or otherwise two
// neighbouring rows. The first rows of the couples come first, so that a lane of a tensor core gets both sums of a couple.
struct Product {
    const char* weights;
    // Two for each couple, or null.
    const float2* biases;
    // The layer's rows for the first product, and for the down product those that the first wrote for each pair.
    const Element* x;
    void* out;
    // Of one expert.
    u32 tiles, tile_bytes;
    u32 inner, out_row_bytes;
    u32 is_first;
    Gating gating;

    DEVICE u64 tile_index(u32 expert, u32 tile) const { return (u64)expert * tiles + tile; }
    DEVICE u32 x_row(u32 pair, u32 top_k) const { return is_first ? pair / top_k : pair; }
    DEVICE float2 bias(u32 expert, u32 couple) const { return biases ? biases[8 * tile_index(expert, 0) + couple] : float2{}; }

    // These three give a function that takes a pair and its two sums of this couple, and stores what they come to.
    template <class Gated> DEVICE auto store_gated(u32 couple, float2 bias, Gated gated) const {
        return [=, column = (Element*)out + couple, row_bytes = out_row_bytes](u32 pair, float gate, float up, bool is_wanted) {
            store_if(is_wanted, (char*)column + (u64)pair * row_bytes, narrow(gated(gate + bias.x, up + bias.y)));
        };
    }

    DEVICE auto store_squared_relu(u32 couple) const {
        return [=, column = (Element*)out + 2 * couple, row_bytes = out_row_bytes](u32 pair, float first, float second, bool is_wanted) {
            const auto both = two_elements(gated(first, first, {Gating::RELU}), gated(second, second, {Gating::RELU}));
            store_if(is_wanted, (char*)column + (u64)pair * row_bytes, both);
        };
    }

    DEVICE auto store_outputs(u32 couple, float2 bias) const {
        return [=, column = (Output*)out + 2 * couple, row_bytes = out_row_bytes](u32 pair, float first, float second, bool is_wanted) {
            store_if(is_wanted, (char*)column + (u64)pair * row_bytes, two_outputs(first + bias.x, second + bias.y));
        };
    }
};
