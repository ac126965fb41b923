// Brings a block's keys and values into its ring.

// Leaves them as they lie in their page. On Hopper one thread does that, and otherwise all of them.
struct Copying {
    static constexpr u32 SLICE_BYTES = STORED_SLICE_BYTES;

    // Fills the ring's stage with `slices` from `first`, and then `more_slices` from `second`.
    static DEVICE void fill_stage(const Block& block, const Ring& ring, const char* first, u32 slices, const char* second = nullptr,
                                  u32 more_slices = 0) {
        const u32 bytes = slices * SLICE_BYTES, more_bytes = more_slices * SLICE_BYTES;
        const u32 stage = swizzled_memory() + ring.stage * (bytes + more_bytes);
        auto copy = [&](u32 to, const char* from, u32 bytes) {
#if HOPPER
            copy_bytes(to, from, bytes, ring, block.policy());
#else
            for (u32 byte = 16 * threadIdx.x; byte < bytes; byte += 16 * blockDim.x) copy_async(to + byte, from + byte);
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

    static DEVICE void look_ahead(const Block&, u32) {}
};

#if HOPPER && KV_Q8
// Widens blocks, for the matrix instructions that read shared memory by themselves. A team of four warps does that.
struct Widening {
    static constexpr u32 SLICE_BYTES = 2 * 64 * SLICE;

    static DEVICE void fill_stage(const Block&, const Ring& ring, const char* first, u32 slices) {
        ROLLED for (u32 slice = 0; slice < slices; slice++) {
            const SliceWidener<128> widener(first + slice * STORED_SLICE_BYTES);
            if (slice == 0) ring.await_free();
            widener.write(swizzled_memory() + (ring.stage * slices + slice) * SLICE_BYTES);
        }
        ring.fill_by_stores();
    }

    // The team waits for each of its loads, so they had better find tile `i` in L2.
    static DEVICE void look_ahead(const Block& block, u32 i) {
        if (threadIdx.x % 128 != 32 * (i % 4) || i >= block.count) return;
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(block.keys(i, block.page(i))), "n"(2 * STORED_TILE_BYTES));
    }
};
#endif

// Its stages hold a tile of keys and one slice of their values, which is all of them unless the head is wide.
template <class Filling = Copying> struct TileFeeder {
    static constexpr u32 SLICES = HEAD_DIM / SLICE + 1, STAGE_BYTES = SLICES * Filling::SLICE_BYTES;

    const Block& block;
    Ring ring;
    u32 next = 0, page = block.page(0);

    static DEVICE u32 keys_in(u32 stage) { return swizzled_memory() + stage * STAGE_BYTES; }
    static DEVICE u32 values_in(u32 stage) { return keys_in(stage) + STAGE_BYTES - Filling::SLICE_BYTES; }

    DEVICE u32 settled() const { return block.settled(); }

    DEVICE void feed_until(u32 end) {
        ROLLED while (next < min(end, block.count)) feed();
    }

    DEVICE void feed() {
        const char* keys = block.keys(next, page);
        page = block.page(++next);
        if (next == 1) Filling::look_ahead(block, 1);
        Filling::look_ahead(block, next + 1);
        Filling::fill_stage(block, ring, keys, SLICES);
        ring.advance();
    }
};

// The same for heads of one slice, by whole warps that may have lines to work on too. So that feeding holds them up little,
// their lanes find 32 tiles at once.
struct WarpFeeder {
    const Block& block;
    Ring ring;
    u32 next = 0;
    const char* own_keys = nullptr;

    static DEVICE u32 keys_in(u32 stage) { return swizzled_memory() + stage * 2 * STORED_SLICE_BYTES; }
    static DEVICE u32 values_in(u32 stage) { return keys_in(stage) + STORED_SLICE_BYTES; }

    DEVICE void feed_until(u32 end) {
        ROLLED for (; next < min(end, block.count); next++, ring.advance()) {
            const u32 own = min(next + threadIdx.x % 32, block.count - 1);
            if (next % 32 == 0) own_keys = block.keys(own, block.page(own));
            const char* keys = (const char*)__shfl_sync(WHOLE_WARP, (u64)own_keys, next % 32);
#if HOPPER
            if (is_elected()) Copying::fill_stage(block, ring, keys, 2);
            __syncwarp();
#else
            Copying::fill_stage(block, ring, keys, 2);
#endif
        }
    }
};

// For wide heads, whose tiles would fill shared memory. Its stages hold WIDTH dimensions of a tile, and it works in rounds:
// all of a tile's keys, then VALUE_STAGES of the values of the tile before, so that a softmax has a product to hide behind.
template <u32 WIDTH, u32 VALUE_STAGES, class Filling = Copying> struct SliceFeeder {
    static constexpr u32 STAGE_BYTES = WIDTH / SLICE * Filling::SLICE_BYTES;
    static constexpr u32 KEY_STAGES = HEAD_DIM / WIDTH, ROUND = KEY_STAGES + VALUE_STAGES;

    const Block& block;
    Ring ring;
    // Of the values.
    u32 first_dimension = 0;
    u32 fed = 0, round = 0, in_round = 0, page = block.page(0);
    const char *keys = nullptr, *values = nullptr;

    // How many of its first stages this step does not write.
    DEVICE u32 settled() const { return block.settled() ? block.settled() * ROUND - VALUE_STAGES : 0; }

    DEVICE void feed_until(u32 end) {
        ROLLED for (; fed < min(end, block.count * ROUND); fed++) {
            if (in_round == 0) {
                values = keys + stored_bytes(HEAD_DIM + first_dimension);
                if (round < block.count) keys = block.keys(round, page), page = block.page(round + 1);
                else in_round = KEY_STAGES;
                Filling::look_ahead(block, round + 1);
            }
            const bool is_keys = in_round < KEY_STAGES;
            const char* from = is_keys ? keys + in_round * stored_bytes(WIDTH) : values + (in_round - KEY_STAGES) * stored_bytes(WIDTH);
            Filling::fill_stage(block, ring, from, WIDTH / SLICE);
            ring.advance();
            if (++in_round == (round ? ROUND : KEY_STAGES)) in_round = 0, round++;
        }
    }
};
