// One warp's two products with a tile that lies in shared memory as it does in its page.

// The address of an element that lies `dimensions` further in its tile. The two offsets must have no bit in common.
DEVICE u32 moved(u32 address, u32 dimensions) { return (address ^ dimensions % 64 * 2) + dimensions / 64 * 2 * PANEL; }

#if !KV_Q8

// Adds 32 dimensions' share to the scores of 2 * COUNT keys.
template <u32 COUNT>
DEVICE void score_steps(float (&scores)[COUNT], const u32 (*queries)[4], u32 keys, u32 first_slot, u32 first_dimension) {
    const u32 lane = threadIdx.x % 32, address = keys + 128 * first_slot + 2 * tile_index(lane / 16 * 8 + lane % 8, lane & 8);
    UNROLL for (u32 k = 0; k < 2; k++) {
        UNROLL for (u32 n = 0; n < COUNT / 8; n++) {
            u32 b[4];
            load_matrices(b, moved(address, first_dimension + 16 * k) + n * 16 * 128);
            multiply_add(scores + 8 * n, queries[k], b[0], b[1]);
            multiply_add(scores + 8 * n + 4, queries[k], b[2], b[3]);
        }
    }
}

// Adds a tile's values to the sums of WIDTH dimensions.
template <u32 WIDTH> DEVICE void add_values(float* sums, const u32 (&weights)[4][4], u32 values, u32 first_dimension) {
    const u32 lane = threadIdx.x % 32, address = moved(values + 2 * tile_index(lane % 16, lane / 16 * 8), first_dimension);
    UNROLL for (u32 k = 0; k < 4; k++) {
        UNROLL for (u32 n = 0; n < WIDTH / 16; n++) {
            u32 b[4];
            load_matrices_transposed(b, moved(address, 16 * n) + k * 16 * 128);
            multiply_add(sums + 8 * n, weights[k], b[0], b[1]);
            multiply_add(sums + 8 * n + 4, weights[k], b[2], b[3]);
        }
    }
}

#else

// As `moved`, among the integers of blocks.
DEVICE u32 moved_in_blocks(u32 address, u32 dimensions) {
    return (address ^ dimensions % 64) + dimensions % SLICE / 64 * PANEL + stored_bytes(dimensions);
}

template <u32 COUNT>
DEVICE void score_steps(float (&scores)[COUNT], const u32 (*queries)[4], u32 keys, u32 first_slot, u32 first_dimension) {
    const u32 lane = threadIdx.x % 32, integers = keys + 64 * first_slot + integer_offset(lane / 16 * 8 + lane % 8, 2 * (lane & 8));
    const u32 exponents = keys + exponent_offset(first_slot + lane / 4, first_dimension);
    UNROLL for (u32 n = 0; n < COUNT / 8; n++) {
        u32 words[4], scales[2];
        load_matrices(words, moved_in_blocks(integers, first_dimension) + n * 16 * 64);
        UNROLL for (u32 eighth = 0; eighth < 2; eighth++) {
            u32 exponent;
            asm volatile("ld.shared.u8 %0, [%1];" : "=r"(exponent) : "r"(exponents + 16 * n + 8 * eighth) : "memory");
            scales[eighth] = scales_of(exponent * 0x10001);
        }
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 k = i / 2, eighth = i % 2;
            const uint2 b = widen_word(words[2 * eighth + k], scales[eighth]);
            multiply_add(scores + 8 * n + 4 * eighth, queries[k], b.x, b.y);
        }
    }
}

// `first_dimension` is a multiple of WIDTH.
template <u32 WIDTH> DEVICE void add_values(float* sums, const u32 (&weights)[4][4], u32 values, u32 first_dimension) {
    const u32 lane = threadIdx.x % 32, integers = moved_in_blocks(values + integer_offset(lane, 0), first_dimension);
    const u32 exponents = values + exponent_offset(lane % 4 * 2, first_dimension);
    UNROLL for (u32 half = 0; half < 2; half++) {
        u32 scales[4];
        UNROLL for (u32 n = 0; n < WIDTH / 16; n++) {
            u32 words[4];
            load_matrices_transposed(words, moved_in_blocks(integers, 16 * n) + half * 32 * 64);
            UNROLL for (u32 eighth = 0; eighth < 4 && n % 2 == 0; eighth++) {
                u32 two;
                asm volatile("ld.shared.u16 %0, [%1];" : "=r"(two) : "r"(exponents + n / 2 * 64 + 32 * half + 8 * eighth) : "memory");
                scales[eighth] = scales_of(__byte_perm(two, 0, 0x4140));
            }
            UNROLL for (u32 k = 0; k < 2; k++) {
                const uint2 b0 = widen_word(words[2 * k], scales[2 * k]), b1 = widen_word(words[2 * k + 1], scales[2 * k + 1]);
                multiply_add(sums + 8 * n, weights[2 * half + k], b0.x, b1.x);
                multiply_add(sums + 8 * n + 4, weights[2 * half + k], b0.y, b1.y);
            }
        }
    }
}

#endif

DEVICE void score_keys(float (&scores)[32], const u32 (&queries)[HEAD_DIM / 16][4], u32 keys) {
    UNROLL for (u32 k = 0; k < HEAD_DIM / 16; k += 2) score_steps(scores, queries + k, keys, 0, 16 * k);
}
