// Quantized weights of one form, BITS and SCALING. quant/pack.rs describes their tiles and chunks.

enum Scaling : u32 { CENTERED, OFFSET, HALVES };

constexpr u32 CHUNK_COLUMNS = 128, STEPS = CHUNK_COLUMNS / 16;
constexpr u32 SCALE_VECTORS = SCALING == CENTERED ? 1 : 2;
constexpr u32 CHUNK_BYTES = 256 * BITS + 128 * SCALE_VECTORS;

// Mirrors `Weights` in quant/mod.rs.
struct Weights {
    const char* tiles;
    // `outputs` rows, which are those of the whole matrix from `first` on. `inner` is padded.
    u32 first, outputs, inner;
    // How far the ups lie below the gates, if a tile has 8 of each. Otherwise 0.
    u32 ups;
    u32 tile_count;

    // An even number.
    DEVICE u32 chunks() const { return (inner + 2 * CHUNK_COLUMNS - 1) / (2 * CHUNK_COLUMNS) * 2; }
    DEVICE const char* at(u32 tile, u32 chunk) const { return tiles + ((u64)tile * chunks() + chunk) * CHUNK_BYTES; }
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
constexpr float MIDDLE = SCALING == OFFSET ? 0 : 128.0f / BYTE_FACTOR;
constexpr u32 NEGATIVE_MIDDLE_BYTES = 0x80808080, NEGATIVE_ZEROS = 0x80008000;

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn." PTX_FORMAT "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// One element of a pair, in both halves.
DEVICE u32 twice(u32 pair, u32 index) {
    u32 result;
    if (index == 0) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(result) : "r"(pair));
    else asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(result) : "r"(pair));
    return result;
}

// What one lane needs of a chunk.
struct Share {
    u32 words[2][BITS], scales[4 * SCALE_VECTORS];

    DEVICE void load(const char* chunk, u32 lane) {
        UNROLL for (u32 i = 0; i < BITS; i++) {
            const uint2 both = ((const uint2*)chunk)[32 * i + lane];
            words[0][i] = both.x, words[1][i] = both.y;
        }
        UNROLL for (u32 i = 0; i < SCALE_VECTORS; i++) {
            const uint4 four = ((const uint4*)(chunk + 256 * BITS))[lane / 4 * SCALE_VECTORS + i];
            scales[4 * i] = four.x, scales[4 * i + 1] = four.y, scales[4 * i + 2] = four.z, scales[4 * i + 3] = four.w;
        }
    }

    // One code at the top of each byte. See `pieces` in quant/bits.rs.
    DEVICE u32 codes(u32 step, u32 group) const {
        constexpr u32 SPARE = 8 - BITS, MASK = (1u << BITS) - 1;
        const u32 side = step / 4, quad = step % 4 * 2 + group;
        if (quad < BITS) return (words[side][quad] << SPARE) & (0x01010101u * (MASK << SPARE));
        u32 joined = 0;
        UNROLL for (u32 word = 0; word < BITS; word++) {
            // This word's spare bits would start at this place in the code.
            const int place = (int)(word * SPARE) - (int)((quad - BITS) * BITS), shift = BITS - place - (int)SPARE;
            if (place <= -(int)SPARE || place >= BITS) continue;
            const u32 mask = (((1u << SPARE) - 1) << (place + 8) >> 8) & MASK;
            joined |= (shift < 0 ? words[side][word] << -shift : words[side][word] >> shift) & (0x01010101u * (mask << SPARE));
        }
        return joined;
    }

    // The lane's part of a step's 16 x 16 weights, as `multiply_add` takes it.
    DEVICE void widen(u32 step, u32 (&weights)[4]) const {
        UNROLL for (u32 group = 0; group < 2; group++) {
            const u32 pair = scales[SCALING == CENTERED ? step / 2 : step / 2 * 2 + group];
            const u32 which = SCALING == CENTERED ? group : SCALING == HALVES ? step % 2 : 0, four = codes(step, group);
            u32 offset = SCALING == OFFSET ? twice(pair, 1) : NEGATIVE_ZEROS;
            if (SMALL_SCALES && SCALING != OFFSET) offset = twice(fma_pairs(pair, NEGATIVE_MIDDLE_BYTES, NEGATIVE_ZEROS), which);
            UNROLL for (u32 i = 0; i < 2; i++) {
                u32 two = __byte_perm(four, 0, 0x4140 + 0x202 * i);
                if (!SMALL_SCALES) two = fma_pairs(two, LARGEST_POWERS, narrow_pair(-MIDDLE, -MIDDLE));
                weights[group + 2 * i] = fma_pairs(two, twice(pair, which), offset);
            }
        }
    }
};

// Writes the rows of a plain matrix, a warp for each chunk of each tile. They pass through shared memory, because a
// lane's own pairs lie apart.
KERNEL expand(const Weights w, Element* out) {
    // The padding puts neighbouring rows in different banks.
    __shared__ uint4 staged[EXPANDING_WARPS][16][CHUNK_COLUMNS / 8 + 1];
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, tile = blockIdx.y, chunk = blockIdx.x * EXPANDING_WARPS + warp;
    if (chunk >= w.chunks()) return;
    Share share;
    share.load(w.at(tile, chunk), lane);
    UNROLL for (u32 step = 0; step < STEPS; step++) {
        u32 weights[4];
        share.widen(step, weights);
        UNROLL for (u32 i = 0; i < 4; i++) ((u32*)&staged[warp][i % 2 * 8 + lane / 4][2 * step + i / 2])[lane % 4] = weights[i];
    }
    __syncwarp();
    UNROLL for (u32 i = 0; i < 8; i++) {
        const u32 row = 2 * i + lane / 16, group = row / 8, output = w.output(tile, group, row % 8);
        const u32 column = chunk * CHUNK_COLUMNS + lane % 16 * 8;
        if (output >= w.outputs || column >= w.inner) continue;
        *(uint4*)(out + (u64)(w.first + output + group * w.ups) * w.inner + column) = staged[warp][row][lane % 16];
    }
}

// Launched without overlap after `expand`, because products read their weights before they wait for earlier kernels.
KERNEL fence() {}

// Four lanes for each chunk of the row `blockIdx.x`. Tokens that belong to other segments are left to those.
KERNEL embed(const Weights w, const u32* tokens, u32 vocabulary, float* out) {
    take_turn();
    const u32 output = checked(tokens[blockIdx.x], vocabulary) - w.first, index = blockIdx.y * blockDim.x + threadIdx.x;
    if (output >= w.outputs || index / 4 >= w.chunks()) return;
    Share share;
    share.load(w.at(output / 16, index / 4), output % 8 * 4 + index % 4);
    UNROLL for (u32 step = 0; step < STEPS; step++) {
        u32 weights[4];
        share.widen(step, weights);
        UNROLL for (u32 i = 0; i < 2; i++) {
            const u32 column = index / 4 * CHUNK_COLUMNS + 16 * step + 8 * i + index % 4 * 2;
            const u32 pair = output / 8 % 2 ? weights[2 * i + 1] : weights[2 * i];
            if (column < w.inner) *(float2*)(out + (u64)blockIdx.x * w.inner + column) = {widen((Element)pair), widen((Element)(pair >> 16))};
        }
    }
}
