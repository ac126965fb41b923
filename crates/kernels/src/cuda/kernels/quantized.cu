// Quantized weights of one form, which quant/form.rs describes and defines. quant/pack.rs lays out their panels.

enum class Scales { Centered, Offset, Halves, OffsetHalves, Exponent };
constexpr bool HAS_OFFSETS = SCALES == Scales::Offset || SCALES == Scales::OffsetHalves;

constexpr u32 CHUNK_COLUMNS = 128, STEPS = CHUNK_COLUMNS / 16;
constexpr u32 PANEL_BYTES = 128 * BITS + 32 * SCALE_WORDS, CHUNK_BYTES = 2 * PANEL_BYTES;

// Mirrors `Weights` in quant/mod.rs.
struct Weights {
    const char* tiles;
    // `outputs` rows, which are those of the whole matrix from `first` on. `inner` is padded to whole panels.
    u32 first, outputs, inner;
    // How far the ups lie below the gates, if a tile has 8 of each. Otherwise 0.
    u32 ups;
    u32 tile_count;

    // Those of whole spans. What lies past a tile's end may be read: it is the next tile, or zeros.
    DEVICE u32 chunks() const { return (inner + 2 * CHUNK_COLUMNS - 1) / (2 * CHUNK_COLUMNS) * 2; }
    DEVICE u32 tile_bytes() const { return inner / 64 * PANEL_BYTES; }
    DEVICE const char* at(u32 tile, u32 chunk) const { return tiles + (u64)tile * tile_bytes() + chunk * CHUNK_BYTES; }
    // The output of a row in a tile's first or second group.
    DEVICE u32 output(u32 tile, u32 group, u32 row) const { return (ups ? 8 * tile : 16 * tile + 8 * group) + row; }
};

// A byte in the low bits of an `Element` is a tiny number that is still proportional to it, so codes need no conversion.
// Times the largest power of two, it is `byte / BYTE_FACTOR`. Scales are stored to match. With SMALL_SCALES they also
// hold that power of two, which saves a step and changes no bit.
#if defined(FORMAT_BF16)
constexpr u32 LARGEST_POWERS = 0x7f007f00;
#else
constexpr u32 LARGEST_POWERS = 0x78007800;
#endif
// Codes are moved to the top of their byte, so the middle one is 128 in every form.
constexpr float MIDDLE = HAS_OFFSETS ? 0 : 128.0f / BYTE_FACTOR;
constexpr u32 NEGATIVE_MIDDLE_BYTES = 0x80808080;

// One element of a pair, in both halves.
DEVICE u32 twice(u32 pair, u32 index) {
    u32 result;
    if (index == 0) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(result) : "r"(pair));
    else asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(result) : "r"(pair));
    return result;
}

// Unlike `__byte_perm`, this honours a selector's fourth bit, which asks for the chosen byte's sign in every bit.
DEVICE u32 select_bytes(u64 table, u32 selectors) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"((u32)table), "r"((u32)(table >> 32)), "r"(selectors));
    return result;
}

DEVICE u32 rotate_right(u32 word, u32 bits) { return __funnelshift_r(word, word, bits); }

// Reads the words of one of OWNERS lanes or rows. See `put_words` in quant/pack.rs.
template <u32 COUNT, u32 OWNERS> DEVICE void load_words(u32* to, const char* from, u32 owner) {
    constexpr u32 RUN = COUNT >= 4 ? 4 : COUNT >= 2 ? 2 : 1;
    if constexpr (RUN == 4) {
        const uint4 four = ((const uint4*)from)[owner];
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    } else if constexpr (RUN == 2) {
        const uint2 two = ((const uint2*)from)[owner];
        to[0] = two.x, to[1] = two.y;
    } else {
        to[0] = ((const u32*)from)[owner];
    }
    if constexpr (COUNT > RUN) load_words<COUNT - RUN, OWNERS>(to + RUN, from + 4 * RUN * OWNERS, owner);
}

// What one lane needs of a chunk.
struct Share {
    u32 words[2][BITS], scales[2 * SCALE_WORDS];

    DEVICE void load(const char* chunk, u32 lane) {
        UNROLL for (u32 panel = 0; panel < 2; panel++) {
            load_words<BITS, 32>(words[panel], chunk + panel * PANEL_BYTES, lane);
            load_words<SCALE_WORDS, 8>(scales + panel * SCALE_WORDS, chunk + panel * PANEL_BYTES + 128 * BITS, lane / 4);
        }
    }

#if defined(NEGATIVE_LEVELS)
    // A quad's levels plus 128, one in each byte. A permute looks up eight entries, so the table is two of magnitudes.
    // Magnitudes are below 128, so a code from the other half, whose selector has its fourth bit set, gives zero.
    DEVICE u32 codes(u32 step, u32 group) const {
        const u32 selectors = words[step / 4][step % 4] >> 16 * group;
        return 0x80808080 + select_bytes(POSITIVE_LEVELS, selectors ^ 0x8888) - select_bytes(NEGATIVE_LEVELS, selectors);
    }
#else
    // One code at the top of each byte. See `pieces` in quant/bits.rs.
    DEVICE u32 codes(u32 step, u32 group) const {
        constexpr u32 SPARE = 8 - BITS, MASK = (1u << BITS) - 1;
        const u32 panel = step / 4, quad = step % 4 * 2 + group;
        if (quad < BITS) return (words[panel][quad] << SPARE) & (0x01010101u * (MASK << SPARE));
        u32 joined = 0;
        UNROLL for (u32 word = 0; word < BITS; word++) {
            // This word's spare bits would start at this place in the code.
            const int place = (int)(word * SPARE) - (int)((quad - BITS) * BITS), shift = BITS - place - (int)SPARE;
            if (place <= -(int)SPARE || place >= BITS) continue;
            const u32 mask = (((1u << SPARE) - 1) << (place + 8) >> 8) & MASK;
            joined |= (shift < 0 ? words[panel][word] << -shift : words[panel][word] >> shift) & (0x01010101u * (mask << SPARE));
        }
        return joined;
    }
#endif

    // An E2M1 number in a bf16's sign, lowest exponent bits and highest mantissa bit is a tiny multiple of its value,
    // subnormals included. See `e2m1_word` in quant/pack.rs. Times a power of two, every weight is exact.
    DEVICE void widen_e2m1(u32 step, u32 (&weights)[4]) const {
        constexpr u32 E2M1 = 0x81c081c0, MANTISSAS = 0x00400040, EXPONENTS = 0x7f807f80;
        const u32 word = words[step / 4][step % 4];
        const u32 pairs[4] = {word & E2M1, rotate_right(word, 4) & E2M1, word << 6 & E2M1,
                              (rotate_right(word, 6) & (E2M1 - MANTISSAS)) | (word << 2 & MANTISSAS)};
        u32 powers = rotate_right(scales[step / 4], step / 2 % 2 * 8) & EXPONENTS;
#if defined(FORMAT_F16)
        powers = narrow_pair(__uint_as_float(powers << 16), __uint_as_float(powers & 0xffff0000));
#endif
        UNROLL for (u32 i = 0; i < 4; i++) {
            u32 two = pairs[i];
#if defined(FORMAT_F16)
            two = (two & NEGATIVE_ZEROS) | (two & ~NEGATIVE_ZEROS) << 3;
#endif
            if (!SMALL_SCALES) two = fma_pairs(two, LARGEST_POWERS, NEGATIVE_ZEROS);
            weights[i] = fma_pairs(two, twice(powers, i % 2), NEGATIVE_ZEROS);
        }
    }

    DEVICE void widen_integers(u32 step, u32 (&weights)[4]) const {
        UNROLL for (u32 group = 0; group < 2; group++) {
            const u32 block_or_half = SCALES == Scales::OffsetHalves ? step : step / 2;
            const u32 pair = scales[SCALES == Scales::Centered ? block_or_half : 2 * block_or_half + group];
            const u32 which = SCALES == Scales::Centered ? group : SCALES == Scales::Halves ? step % 2 : 0;
            const u32 four = codes(step, group);
            u32 offset = HAS_OFFSETS ? twice(pair, 1) : NEGATIVE_ZEROS;
            if (SMALL_SCALES && !HAS_OFFSETS) offset = twice(fma_pairs(pair, NEGATIVE_MIDDLE_BYTES, NEGATIVE_ZEROS), which);
            UNROLL for (u32 i = 0; i < 2; i++) {
                u32 two = __byte_perm(four, 0, 0x4140 + 0x202 * i);
                if (!SMALL_SCALES) two = fma_pairs(two, LARGEST_POWERS, narrow_pair(-MIDDLE, -MIDDLE));
                weights[group + 2 * i] = fma_pairs(two, twice(pair, which), offset);
            }
        }
    }

    // The lane's part of a step's 16 x 16 weights, as `multiply_add` takes it.
    DEVICE void widen(u32 step, u32 (&weights)[4]) const {
        if (SCALES == Scales::Exponent) widen_e2m1(step, weights);
        else widen_integers(step, weights);
    }
};
