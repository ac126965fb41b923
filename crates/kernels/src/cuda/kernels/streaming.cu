// What the products for few rows share. The last LOADERS threads of a block stream weights and rows of x into a ring,
// which takes in weights before x is ready. A box of a matrix is a run of panels of 64 columns, and a panel a run of
// swizzled rows.

enum Epilogue : u32 { STORE, ADD, GATE };

// Of a row's 64 columns in one panel.
constexpr u32 ROW_BYTES = 128;

// Where a row's piece of 16 bytes lies in its panel.
DEVICE u32 swizzled(u32 row, u32 piece) { return ROW_BYTES * row + 16 * (piece ^ row % 8); }

// How Hopper's copy engine finds a box of a matrix.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

#if HOPPER

DEVICE void copy_box(u32 to, const TensorMap& map, u32 row, u32 panel, const Ring& ring, u64 policy) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(to), "l"(&map), "r"(0), "r"(row), "r"(panel), "r"(ring.full()), "l"(policy) : "memory");
}

// In shared memory. One thread raises it while another looks.
struct Flag {
    u32 word;

    DEVICE void raise() { atomicExch(&word, 1); }
    DEVICE bool is_raised() { return atomicOr(&word, 0); }
};

// Before the block's turn, loads are spread out. A burst would fill the memory's queues, and the small kernel whose
// turn it is would wait behind it.
struct Pace {
    // About the time in which memory supplies a multiprocessor with a KiB.
    static constexpr u32 CYCLES_PER_KIB = 50;

    Flag& has_turn;
    u32 start = clock();
    // Reading the clock is slow enough to hold the loads up.
    bool is_over = false;

    DEVICE void await(u32 loaded_kib) {
        while (!is_over) {
            is_over = has_turn.is_raised();
            if ((u32)clock() - start >= loaded_kib * CYCLES_PER_KIB) return;
        }
    }
};

// Waits for the block's turn, and then brings `count` boxes of x, each to where `place` says for its stage.
template <u32 PANELS, class Place, class AwaitTurn>
DEVICE void load_rows(Ring ring, const TensorMap& map, u32 first_row, u32 rows, u32 first_box, u32 count, Flag& has_turn, Place place,
                      AwaitTurn await_turn) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
    await_turn();
    ROLLED for (u32 box = 0; box < count; box++, ring.advance()) {
        ring.await_free();
        ring.fill_with(PANELS * rows * ROW_BYTES);
        copy_box(place(ring.stage), map, first_row, (first_box + box) * PANELS, ring, EVICT_NORMALLY);
        if (box == 0) has_turn.raise();
    }
}

#else

// All loaders call this. What lies outside the matrix becomes zeros.
template <u32 PANELS> DEVICE void copy_box(u32 to, u32 box_rows, const Element* matrix, u32 rows, u32 inner, u32 first, u32 box) {
    for (u32 piece = threadIdx.x % LOADERS; piece < box_rows * 8 * PANELS; piece += LOADERS) {
        const u32 row = piece / (8 * PANELS), panel = piece / 8 % PANELS, column = 64 * (box * PANELS + panel) + piece % 8 * 8;
        const bool present = first + row < rows && column < inner;
        const Element* from = matrix + (present ? (u64)(first + row) * inner + column : 0);
        copy_async(to + swizzled(panel * box_rows + row, piece % 8), from, present);
    }
}

#endif
