// Keys and values as the blocks of kv_format.rs. They widen exactly, so attention on them keeps its arithmetic.
//
// A tile is a run of slices. A slice has its integers, in swizzled panels of 64 slots x 64 dimensions, and then for each
// block of 32 dimensions the exponents of all slots. Among 16 dimensions, the first eight take turns with the last eight.
// So the even bytes of a word are two neighbouring dimensions, and its odd bytes the two that are eight further on.
#if KV_Q8

constexpr u32 Q8_BLOCK = 32, NOT_FINITE_BLOCK = 0xff;

DEVICE u32 integer_offset(u32 slot, u32 dimension) {
    const u32 d = dimension % SLICE;
    return stored_bytes(dimension) + d / 64 * PANEL + 64 * slot + (d & 48 ^ slot / 2 % 4 * 16) + d % 8 * 2 + d / 8 % 2;
}

DEVICE u32 exponent_offset(u32 slot, u32 dimension) { return stored_bytes(dimension) + 64 * SLICE + dimension % SLICE / Q8_BLOCK * 64 + slot; }

DEVICE float scale_of(u32 exponent) { return __uint_as_float(exponent << 23); }

// A warp rounds one block, and each lane gives one dimension. Mirrors `Q8Block::round`.
DEVICE void store_block(char* tile, u32 slot, u32 dimension, float x) {
#if defined(FORMAT_F16)
    constexpr int LEAST = 127 - 24, GREATEST = 127 + 9;
#else
    constexpr int LEAST = 127 - 100, GREATEST = 127 + 120;
#endif
    const u32 largest = __reduce_max_sync(WHOLE_WARP, __float_as_uint(x) & 0x7fffffff);
    const bool is_finite = largest < __float_as_uint(INFINITY);
    const int exponent = min(max((int)((largest + (1 << 17) - 1) >> 23) - 6, LEAST), GREATEST);
    const int integer = __float2int_rn(fminf(fmaxf(x * scale_of(254 - exponent), -127.0f), 127.0f));
    tile[integer_offset(slot, dimension)] = is_finite ? integer : 0;
    if (dimension % Q8_BLOCK == 0) tile[exponent_offset(slot, dimension)] = is_finite ? exponent : NOT_FINITE_BLOCK;
}

#if defined(FORMAT_F32)

DEVICE float stored_value(const char* tile, u32 slot, u32 dimension) {
    return (signed char)tile[integer_offset(slot, dimension)] * scale_of((unsigned char)tile[exponent_offset(slot, dimension)]);
}

#else

// What `widen_word` multiplies by, for an exponent in the low byte of each half.
DEVICE u32 scales_of(u32 exponents) {
#if defined(FORMAT_BF16)
    constexpr u32 SIXTY_FOURS = 0x42804280;
    return fma_pairs(exponents << 7, SIXTY_FOURS, NEGATIVE_ZEROS);
#else
    return narrow_pair(scale_of(exponents & 0xff), scale_of(exponents >> 16));
#endif
}

// The pair of a word's even bytes, and that of its odd bytes.
DEVICE uint2 widen_word(u32 integers, u32 scales) {
    // Plus 128, an integer is a byte without a sign.
#if defined(FORMAT_BF16)
    // In the low bits of a bf16, that is 2^-133 times itself. Times 2^127 and less 2, it is the integer over 64.
    constexpr u32 HIGH_BYTES = 0, FACTORS = 0x7f007f00, TERMS = 0xc000c000;
#else
    // Below this high byte, it is itself plus 1,024.
    constexpr u32 HIGH_BYTES = 0x64, FACTORS = 0x3c003c00, TERMS = 0xe480e480;
#endif
    auto pair = [&](u32 selectors) {
        const u32 bytes = __byte_perm(integers ^ 0x80808080, HIGH_BYTES, selectors);
        return fma_pairs(fma_pairs(bytes, FACTORS, TERMS), scales, NEGATIVE_ZEROS);
    };
    return {pair(0x4240), pair(0x4341)};
}

// THREADS threads write a slice to shared memory as it would lie in a page without blocks.
template <u32 THREADS> struct SliceWidener {
    static constexpr u32 PIECES = 4 * SLICE / THREADS;
    uint4 integers[PIECES];
    u32 exponents[PIECES];

    // Of this thread's pieces of 16 bytes.
    static DEVICE u32 index(u32 piece) { return piece * THREADS + threadIdx.x % THREADS; }
    static DEVICE u32 slot(u32 piece) { return index(piece) / 4 % 64; }
    static DEVICE u32 dimension(u32 piece) { return piece * THREADS / 256 * 64 + (threadIdx.x ^ threadIdx.x / 8) % 4 * 16; }

    DEVICE SliceWidener(const char* slice) {
        UNROLL for (u32 i = 0; i < PIECES; i++) {
            integers[i] = __ldcg((const uint4*)slice + index(i));
            exponents[i] = __ldcg((const unsigned char*)slice + exponent_offset(slot(i), dimension(i)));
        }
    }

    DEVICE void write(u32 to) const {
        UNROLL for (u32 i = 0; i < PIECES; i++) {
            const u32 scales = scales_of(exponents[i] * 0x10001), address = to + 2 * tile_index(slot(i), dimension(i));
            const uint2 a = widen_word(integers[i].x, scales), b = widen_word(integers[i].y, scales);
            const uint2 c = widen_word(integers[i].z, scales), d = widen_word(integers[i].w, scales);
            asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(a.x), "r"(b.x), "r"(c.x), "r"(d.x) : "memory");
            asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address ^ 16), "r"(a.y), "r"(b.y), "r"(c.y), "r"(d.y) : "memory");
        }
    }
};

#endif
#endif
