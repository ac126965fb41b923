// Brings a block's keys and values into its ring. On Hopper one thread does that, and otherwise all of them.

// Of up to 128 dimensions of a tile.
constexpr u32 SLICE = HEAD_DIM < 128 ? HEAD_DIM : 128, SLICE_BYTES = 2 * 64 * SLICE;

// Fills the ring's stage with `bytes` from `first`, and then `more_bytes` from `second`.
DEVICE void fill_stage(const Ring& ring, const Element* first, u32 bytes, const Element* second = nullptr, u32 more_bytes = 0) {
    const u32 stage = swizzled_memory() + ring.stage * (bytes + more_bytes);
    auto copy = [&](u32 to, const Element* from, u32 bytes) {
#if HOPPER
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(to), "l"(from), "r"(bytes), "r"(ring.full()) : "memory");
#else
        for (u32 byte = 16 * threadIdx.x; byte < bytes; byte += 16 * blockDim.x) copy_async(to + byte, from + byte / 2);
#endif
    };
    ring.await_free();
#if HOPPER
    ring.fill_with(bytes + more_bytes);
#endif
    copy(stage, first, bytes);
    if (more_bytes) copy(stage + bytes, second, more_bytes);
#if !HOPPER
    ring.fill_when_copied();
#endif
}

// Its stages hold a tile of keys and one slice of their values, which is all of them unless the head is wide.
struct TileFeeder {
    static constexpr u32 STAGE_BYTES = 2 * TILE + SLICE_BYTES;

    const Block& block;
    Ring ring;
    u32 next = 0, page = block.page(0);

    static DEVICE u32 keys_in(u32 stage) { return swizzled_memory() + stage * STAGE_BYTES; }
    static DEVICE u32 values_in(u32 stage) { return keys_in(stage) + 2 * TILE; }

    DEVICE void feed_until(u32 end) {
        ROLLED while (next < min(end, block.count)) feed();
    }

    DEVICE void feed() {
        fill_stage(ring, block.keys(next, page), STAGE_BYTES);
        ring.advance();
        page = block.page(++next);
    }
};

// For wide heads, whose tiles would fill shared memory. Its stages hold WIDTH dimensions of a tile, and it works in rounds:
// all of a tile's keys, then VALUE_STAGES of the values of the tile before, so that a softmax has a product to hide behind.
template <u32 WIDTH, u32 VALUE_STAGES> struct SliceFeeder {
    static constexpr u32 STAGE_BYTES = 2 * 64 * WIDTH, KEY_STAGES = HEAD_DIM / WIDTH, ROUND = KEY_STAGES + VALUE_STAGES;

    const Block& block;
    Ring ring;
    // Of the values.
    u32 first_dimension = 0;
    u32 fed = 0, round = 0, in_round = 0, page = block.page(0);
    const Element *keys = nullptr, *values = nullptr;

    // How many of its first stages this step does not write.
    DEVICE u32 settled() const { return block.settled() ? block.settled() * ROUND - VALUE_STAGES : 0; }

    DEVICE void feed_until(u32 end) {
        ROLLED for (; fed < min(end, block.count * ROUND); fed++) {
            if (in_round == 0) {
                values = keys + TILE + 64 * first_dimension;
                if (round < block.count) keys = block.keys(round, page), page = block.page(round + 1);
                else in_round = KEY_STAGES;
            }
            const bool is_keys = in_round < KEY_STAGES;
            fill_stage(ring, is_keys ? keys + in_round * 64 * WIDTH : values + (in_round - KEY_STAGES) * 64 * WIDTH, STAGE_BYTES);
            ring.advance();
            if (++in_round == (round ? ROUND : KEY_STAGES)) in_round = 0, round++;
        }
    }
};
