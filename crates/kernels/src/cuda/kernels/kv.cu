// The layout of keys and values, and the kernel that writes them. HEAD_DIM is the head's width padded with zeros.
//
// A page holds, for each layer and KV head, a tile of 64 keys and then one of 64 values. A tile is a run of panels of
// 64 slots x 64 dimensions, swizzled as tensor cores read them, so that it enters shared memory by a plain copy.

constexpr u32 PANEL = 64 * 64, TILE = 64 * HEAD_DIM;

DEVICE u32 tile_index(u32 slot, u32 dimension) { return dimension / 64 * PANEL + slot * 64 + (dimension % 64 ^ slot % 8 * 8); }

// One layer of a page pool.
struct Pool {
    Element* pages;
    u32 page_count, layers, layer, query_heads, kv_heads, head_dim;

    DEVICE u32 group() const { return query_heads / kv_heads; }
    DEVICE Element* keys(u32 page, u32 kv_head) const {
        return pages + (((u64)checked(page, page_count) * layers + layer) * kv_heads + kv_head) * 2 * TILE;
    }
};

#define POOL_PARAMETERS Element *pages, u32 page_count, u32 layers, u32 layer, u32 query_heads, u32 kv_heads, u32 head_dim
#define POOL {pages, page_count, layers, layer, query_heads, kv_heads, head_dim}

// One block's share of attention, for any KV head. A *line* is one query head of one row: line `i` of a span is row
// `i / group` and head `i % group` of the group. Mirrors `Work` in schedule.rs.
struct Work {
    // Per layer and head, where its tiles start (in tiles from this address) and how many entries it has. May be null.
    const uint2* packed;
    u32 first_row, first_slot, length, table;
    u32 first_line, lines;
    u32 packed_begin, packed_end, paged_begin, paged_end;
    // Where the first line leaves its partial result, or NONE for a final one, and the distance to the next line's.
    u32 partial, partial_step;
};

// The slots that the row at `slot` sees.
DEVICE uint2 visible(u32 slot, u32 length, u32 behind, u32 ahead) {
    return {slot - min(slot, behind), slot + 1 + min(ahead, length - 1 - slot)};
}

// A warp takes one query head, or one KV head's key and value. `places` holds page * 64 + slot, or NONE for padding.
KERNEL rotate_and_store(POOL_PARAMETERS, const u32* places, float* qkv, u32 stride, const float* angles, u32 angle_stride,
                        const float* query_gain, float query_epsilon, const float* key_gain, float key_epsilon) {
    constexpr u32 PAIRS = HEAD_DIM / 64;
    const Pool pool = POOL;
    const u32 lane = threadIdx.x % 32, head = (blockIdx.y * blockDim.x + threadIdx.x) / 32, half = head_dim / 2;
    const u32 place = places[blockIdx.x];
    take_turn();
    if (head >= query_heads + kv_heads || place == NONE) return;
    const bool is_key = head >= query_heads;
    float* x = qkv + (u64)blockIdx.x * stride + head * head_dim;
    const float* angle = angles + (u64)blockIdx.x * angle_stride;
    const float* gain = is_key ? key_gain : query_gain;

    float pairs[PAIRS][2] = {}, turns[PAIRS][2] = {}, values[PAIRS][2] = {}, squares = 0;
    UNROLL for (u32 p = 0; p < PAIRS; p++) {
        UNROLL for (u32 side = 0; side < 2; side++) {
            u32 i = 32 * p + lane + side * half;
            if (32 * p + lane >= half) continue;
            pairs[p][side] = x[i];
            turns[p][side] = angle[i];
            if (is_key) values[p][side] = x[kv_heads * head_dim + i];
        }
    }
    bool damaged = false;
    UNROLL for (u32 p = 0; p < PAIRS; p++) {
        UNROLL for (u32 side = 0; side < 2; side++) {
            squares = fmaf(pairs[p][side], pairs[p][side], squares);
            if (!isfinite(widen(narrow(values[p][side])))) damaged = true, values[p][side] = 0;
        }
    }
    damaged = __any_sync(WHOLE_WARP, damaged);
    float scale = gain ? 1.0f / sqrtf(warp_sum(squares) / head_dim + (is_key ? key_epsilon : query_epsilon)) : 1.0f;

    Element* keys = is_key ? pool.keys(place / 64, head - query_heads) : nullptr;
    UNROLL for (u32 p = 0; p < PAIRS; p++) {
        u32 i = 32 * p + lane;
        if (i >= half) continue;
        float a = pairs[p][0], b = pairs[p][1], cosine = turns[p][0], sine = turns[p][1];
        if (gain) a = a * scale * gain[i], b = b * scale * gain[half + i];
        float rotated[2] = {a * cosine - b * sine, b * cosine + a * sine};
        UNROLL for (u32 side = 0; side < 2; side++) {
            u32 dimension = i + side * half, index = tile_index(place % 64, dimension);
            if (is_key) {
                keys[index] = narrow(damaged ? NAN : rotated[side]);
                keys[TILE + index] = narrow(values[p][side]);
            } else {
                x[dimension] = rotated[side];
            }
        }
    }
}
