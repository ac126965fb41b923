// The layout of keys and values, and what attention is told about them. HEAD_DIM is the head's width padded with zeros.
//
// A page holds, for each layer and KV head, a tile of 64 keys and then one of 64 values. A tile is a run of panels of
// 64 slots x 64 dimensions, swizzled as tensor cores read them, so that it enters shared memory by a plain copy.
// With KV_Q8, tiles are stored as kv_q8.cu says.

constexpr u32 PANEL = 64 * 64, TILE = 64 * HEAD_DIM;
// A slice is up to 128 dimensions of a tile.
constexpr u32 SLICE = HEAD_DIM < 128 ? HEAD_DIM : 128;
constexpr u32 STORED_SLICE_BYTES = KV_Q8 ? 64 * (SLICE + SLICE / 32) : 64 * SLICE * sizeof(Element);
constexpr u32 STORED_TILE_BYTES = HEAD_DIM / SLICE * STORED_SLICE_BYTES;

// Of the whole slices before this dimension.
DEVICE u32 stored_bytes(u32 dimension) { return dimension / SLICE * STORED_SLICE_BYTES; }

DEVICE u32 tile_index(u32 slot, u32 dimension) { return dimension / 64 * PANEL + slot * 64 + (dimension % 64 ^ slot % 8 * 8); }

// Where a rotated query keeps a dimension. It is rounded to `Element`s, in the place of its unrotated floats. In 16 bits,
// the four dimensions that a lane gives to one tensor-core step lie together.
DEVICE u32 query_index(u32 d) { return sizeof(Element) == 4 ? d : d / 16 * 16 + d % 8 / 2 * 4 + d / 8 % 2 * 2 + d % 2; }

// A lane's share of the left operand of a tensor-core step: these dimensions of its two queries, which may be null.
DEVICE void load_query_step(u32 (&step)[4], const float* const (&queries)[2], u32 first_dimension, u32 head_dim) {
    const u32 dimension = first_dimension + threadIdx.x % 4 * 2;
    UNROLL for (u32 i = 0; i < 2; i++) {
        const uint2* fours = (const uint2*)queries[i] + threadIdx.x % 4;
        const uint2 four = queries[i] && dimension < head_dim ? fours[first_dimension / 4] : uint2{};
        step[i] = four.x, step[2 + i] = dimension + 8 < head_dim ? four.y : 0;
    }
}

// Divides by multiplying, since a division takes a hundred cycles. Mirrors `Divisor` in pages.rs.
struct Divisor {
    // 2^63 / value, rounded up.
    u64 reciprocal;
    u32 value;

    DEVICE u32 quotient(u32 n) const { return (n * (reciprocal >> 32) + __umulhi(n, (u32)reciprocal)) >> 31; }
    DEVICE u32 remainder(u32 n) const { return n - quotient(n) * value; }
};

// One layer of a page pool, whose pages fill slabs. Mirrors `PagePoolLayer` in pages.rs.
struct PagePoolLayer {
    char* slabs;
    u64 slab_bytes;
    // The second is how many query heads read each KV head.
    Divisor pages_per_slab, group;
    u32 page_count, layers, layer, query_heads, kv_heads, head_dim;

    DEVICE char* keys(u32 page, u32 kv_head) const {
        char* slab = slabs + pages_per_slab.quotient(checked(page, page_count)) * slab_bytes;
        return slab + (((u64)pages_per_slab.remainder(page) * layers + layer) * kv_heads + kv_head) * 2 * STORED_TILE_BYTES;
    }
};

// One block's share of attention, for any KV head. A *line* is one query head of one row: line `i` of a span is row
// `i / group` and head `i % group` of the group. Mirrors `Work` in schedule/work.rs.
struct Work {
    // Per layer and head, where its tiles start (in tiles from this address) and how many entries it has. May be null.
    const uint2* packed;
    u32 first_row, first_slot, length;
    // Plus a tile's number, in 32 bits, this is where its page id lies.
    u32 table;
    u32 first_line, lines;
    u32 packed_begin, packed_end, paged_begin, paged_end;
    // Where the first line leaves its partial result, or NONE for a final one, and the distance to the next line's.
    u32 partial, partial_step;
    // Unless this is NONE, the lines are those of the shared rows from here on, and the span only gives them its tiles.
    // Then `partial` counts from each line's own first partial result.
    u32 first_shared_row;
    // Whether no further block takes other lines through the same tiles.
    u32 is_sole_reader;
};

// A row, its place in its sequence, and the partial results of its lines. Mirrors `SharedRow` in schedule/work.rs.
struct Row {
    u32 index, slot, length, partial, partial_step;
};

// What every attention kernel is given. Mirrors `AttentionArguments` in attention.rs.
struct Attention {
    PagePoolLayer pool;
    const Work* works;
    const Row* shared_rows;
    const u32* tables;
    const float* qkv;
    // A logit for each query head. May be null.
    const float* sinks;
    Element* out;
    float* partials;
    u32 stride, out_stride, behind, ahead;
    // Partitions have several segments before this tile, and one from it on.
    u32 early_tiles;
    u32 stages;
    // Turns `q·k` into an exponent of two.
    float scale;

    // The slots that the row at `slot` sees.
    DEVICE uint2 visible(u32 slot, u32 length) const {
        return {slot - min(slot, behind), slot + 1 + min(ahead, length - 1 - slot)};
    }
    // As an exponent of two. A missing sink is one without weight.
    DEVICE float sink(u32 head) const { return sinks ? sinks[head] * 1.44269504f : -INFINITY; }
};
