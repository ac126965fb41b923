// Normalizes and rotates the heads of a row, and writes its keys and values to their page.

// A lane's share of a head: element `32 * p + lane` of each half. Elements past the head's width are zero.
struct Head {
    static constexpr u32 PAIRS = HEAD_DIM / 64;
    float x[PAIRS][2] = {};

    DEVICE Head(const float* from, u32 half) {
        UNROLL for (u32 i = 0; i < 2 * PAIRS; i++) {
            const u32 pair = i / 2 * 32 + threadIdx.x % 32;
            if (from && pair < half) x[i / 2][i % 2] = from[pair + i % 2 * half];
        }
    }

    DEVICE void normalize(const Head& gains, float epsilon, u32 head_dim) {
        float squares = 0;
        UNROLL for (u32 i = 0; i < 2 * PAIRS; i++) squares = fmaf(x[i / 2][i % 2], x[i / 2][i % 2], squares);
        const float scale = 1.0f / sqrtf(warp_sum(squares) / head_dim + epsilon);
        UNROLL for (u32 i = 0; i < 2 * PAIRS; i++) x[i / 2][i % 2] = x[i / 2][i % 2] * scale * gains.x[i / 2][i % 2];
    }

    // `angles` has cosines in its first half, and sines in its second.
    DEVICE void rotate(const Head& angles) {
        UNROLL for (u32 p = 0; p < PAIRS; p++) {
            const float a = x[p][0], b = x[p][1], cosine = angles.x[p][0], sine = angles.x[p][1];
            x[p][0] = a * cosine - b * sine, x[p][1] = b * cosine + a * sine;
        }
    }

    template <typename Visit> DEVICE void for_each(u32 half, Visit visit) {
        UNROLL for (u32 i = 0; i < 2 * PAIRS; i++) {
            const u32 pair = i / 2 * 32 + threadIdx.x % 32;
            if (pair < half) visit(pair + i % 2 * half, x[i / 2][i % 2]);
        }
    }

    DEVICE void store(char* tile, u32 slot, u32 half) {
#if KV_Q8
        // A block may lie across the halves, so lanes trade their elements first.
        __shared__ float heads[ROTATING_WARPS][HEAD_DIM];
        float* head = heads[threadIdx.x / 32];
        __syncwarp();
        for_each(half, [&](u32 dimension, float x) { head[dimension] = widen(narrow(x)); });
        __syncwarp();
        UNROLL for (u32 first = 0; first < HEAD_DIM; first += Q8_BLOCK) {
            const u32 dimension = first + threadIdx.x % 32;
            if (first < 2 * half) store_block(tile, slot, dimension, dimension < 2 * half ? head[dimension] : 0.0f);
        }
#else
        for_each(half, [&](u32 dimension, float x) { ((Element*)tile)[tile_index(slot, dimension)] = narrow(x); });
#endif
    }
};

// A warp takes one of a row's first `heads`: a query head, or a KV head's key and value. `places` holds
// page * 64 + slot, or NONE for padding. Gains and query scales may be null.
KERNEL rotate_and_store(const PagePoolLayer pool, u32 heads, const u32* places, const u32* positions, float* qkv,
                        u32 stride, const float* angles, u32 angle_stride, const float* query_gain, float query_epsilon,
                        const float* key_gain, float key_epsilon, const float* value_gain, float value_epsilon,
                        const float* query_scales, u32 scale_step, u32 last_scale) {
    admit_next_kernel();
    const u32 head = (blockIdx.y * blockDim.x + threadIdx.x) / 32, half = pool.head_dim / 2;
    float* start = qkv + (u64)blockIdx.x * stride + head * pool.head_dim;
    auto rotated = [&](const float* gain, const Head& gains, float epsilon) {
        Head own(start, half);
        const Head turns(angles + (u64)blockIdx.x * angle_stride, half);
        if (gain) own.normalize(gains, epsilon, pool.head_dim);
        own.rotate(turns);
        return own;
    };
    if (head < pool.query_heads) {
        const Head gains(query_gain, half);
        const float scale = query_scales ? query_scales[min(positions[blockIdx.x] / scale_step, last_scale)] : 1.0f;
        await_earlier_kernels();
        Head query = rotated(query_gain, gains, query_epsilon);
        // Lanes write where others have read.
        __syncwarp();
        return query.for_each(half, [&](u32 dimension, float x) { ((Element*)start)[query_index(dimension)] = narrow(x * scale); });
    }

    const u32 place = head < heads ? places[blockIdx.x] : NONE;
    if (place == NONE) return;
    const Head key_gains(key_gain, half), value_gains(value_gain, half);
    char* keys = pool.keys(place / 64, head - pool.query_heads);
    await_earlier_kernels();
    Head value(start + pool.kv_heads * pool.head_dim, half), key = rotated(key_gain, key_gains, key_epsilon);
    if (value_gain) value.normalize(value_gains, value_epsilon, pool.head_dim);
    bool damaged = false;
    value.for_each(half, [&](u32, float& x) {
        if (!isfinite(widen(narrow(x)))) x = 0.0f, damaged = true;
    });
    if (__any_sync(WHOLE_WARP, damaged)) key.for_each(half, [](u32, float& x) { x = NAN; });
    value.store(keys + STORED_TILE_BYTES, place % 64, half);
    key.store(keys, place % 64, half);
}
