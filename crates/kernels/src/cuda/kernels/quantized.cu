// Quantized weights of one form, BITS and SCALING. quant/pack.rs describes their tiles and chunks.
//
// Weights are widened to `Element` in registers, and each output is one chain of `mma` steps, first to last. So the
// product here has the bits of any other product on the matrix that `expand` writes.

enum Scaling : u32 { CENTERED, OFFSET, HALVES };
enum Epilogue : u32 { STORE, ADD, GATE };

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

    DEVICE u32 chunks() const { return (inner + CHUNK_COLUMNS - 1) / CHUNK_COLUMNS; }
    DEVICE const char* at(u32 tile, u32 chunk) const { return tiles + ((u64)tile * chunks() + chunk) * CHUNK_BYTES; }
    // The output of this lane in a tile's first or second group of rows.
    DEVICE u32 output(u32 tile, u32 group, u32 lane) const { return (ups ? 8 * tile : 16 * tile + 8 * group) + lane / 4; }
};

DEVICE float half_at(u32 pair, u32 index) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"((u16)(pair >> 16 * index)));
    return wide;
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

    // One code in each byte. See `pieces` in quant/bits.rs.
    DEVICE u32 codes(u32 step, u32 group) const {
        constexpr u32 SPARE = 8 - BITS, MASK = 0x01010101u * ((1u << BITS) - 1);
        const u32 side = step / 4, quad = step % 4 * 2 + group;
        if (quad < BITS) return words[side][quad] & MASK;
        u32 joined = 0;
        UNROLL for (u32 word = 0; word < BITS; word++) {
            // This word's spare bits would start at this place in the code.
            const int place = (int)(word * SPARE) - (int)((quad - BITS) * BITS);
            if (place <= -(int)SPARE || place >= BITS) continue;
            const u32 mask = (((1u << SPARE) - 1) << (place + 8) >> 8) & ((1u << BITS) - 1);
            joined |= (words[side][word] >> (BITS - place)) & (0x01010101u * mask);
        }
        return joined;
    }

    // The lane's part of a step's 16 x 16 weights, as `multiply_add` takes it.
    DEVICE void widen(u32 step, u32 (&weights)[4]) const {
        UNROLL for (u32 group = 0; group < 2; group++) {
            const u32 pair = scales[SCALING == CENTERED ? step / 2 : step / 2 * 2 + group];
            const float scale = half_at(pair, SCALING == CENTERED ? group : SCALING == HALVES ? step % 2 : 0);
            // A code in the second byte of 2^15 makes 2^15 + code, with no conversion.
            const float bias = SCALING == OFFSET ? fmaf(-32768.0f, scale, half_at(pair, 1)) : -(32768.0f + (1 << (BITS - 1))) * scale;
            const u32 four = codes(step, group);
            auto weight = [&](u32 byte) { return fmaf(__uint_as_float(__byte_perm(four, 0x47000000, 0x7404 + 16 * byte)), scale, bias); };
            weights[group] = narrow_pair(weight(0), weight(1));
            weights[group + 2] = narrow_pair(weight(2), weight(3));
        }
    }
};

// Calls `take` with a group, a column and the weights there and in the next column, for this lane's share of a chunk.
template <typename Take> DEVICE void for_each_pair(const Weights& w, u32 tile, u32 chunk, u32 lane, Take take) {
    Share share;
    share.load(w.at(tile, chunk), lane);
    UNROLL for (u32 step = 0; step < STEPS; step++) {
        u32 weights[4];
        share.widen(step, weights);
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 column = chunk * CHUNK_COLUMNS + 16 * step + i / 2 * 8 + lane % 4 * 2;
            if (column < w.inner) take(i % 2, column, weights[i]);
        }
    }
}

// Writes the rows of a plain matrix, a warp for each chunk of each tile.
KERNEL expand(const Weights w, Element* out) {
    const u32 tile = blockIdx.x, chunk = blockIdx.y * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (chunk >= w.chunks()) return;
    for_each_pair(w, tile, chunk, lane, [&](u32 group, u32 column, u32 pair) {
        const u32 output = w.output(tile, group, lane);
        if (output < w.outputs) *(u32*)(out + (u64)(w.first + output + group * w.ups) * w.inner + column) = pair;
    });
}

// Launched without overlap after `expand`, because products read their weights before they wait for earlier kernels.
KERNEL fence() {}

// Four lanes for each chunk of the row `blockIdx.x`. Tokens that belong to other segments are left to those.
KERNEL embed(const Weights w, const u32* tokens, u32 vocabulary, float* out) {
    take_turn();
    const u32 output = checked(tokens[blockIdx.x], vocabulary) - w.first, index = blockIdx.y * blockDim.x + threadIdx.x;
    if (output >= w.outputs || index / 4 >= w.chunks()) return;
    for_each_pair(w, output / 16, index / 4, output % 8 * 4 + index % 4, [&](u32 group, u32 column, u32 pair) {
        float* to = out + (u64)blockIdx.x * w.inner + column;
        if (group == output / 8 % 2) to[0] = widen((Element)pair), to[1] = widen((Element)(pair >> 16));
    });
}

// Mirrors `Product` in quant/mod.rs. `bias` and `out` are those of the whole matrix.
struct Product {
    const Element* x;
    const float* bias;
    void* out;
    u32 rows, stride;
    Epilogue epilogue;
};

// Two warps meet at a barrier: the one that has stored the sums, and the one that waits for them.
DEVICE void pass_to(u32 warp) { asm volatile("bar.arrive %0, 64;" ::"r"(1 + warp) : "memory"); }
DEVICE void await_turn(u32 warp) { asm volatile("bar.sync %0, 64;" ::"r"(1 + warp) : "memory"); }

// Asks L2 for a chunk.
DEVICE void prefetch(const Weights& w, u32 tile, u32 chunk, u32 lane) {
    if (chunk >= w.chunks()) return;
#if HOPPER
    if (lane == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(w.at(tile, chunk)), "n"(CHUNK_BYTES));
#else
    if (128 * lane < CHUNK_BYTES) asm volatile("prefetch.global.L2 [%0];" ::"l"(w.at(tile, chunk) + 128 * lane));
#endif
}

// A warp's copy of one chunk of some rows of x. Lanes that read their pairs from memory would each want another line.
template <u32 TILES> struct StagedRows {
    // The padding puts neighbouring rows in different banks.
    static constexpr u32 ROW_BYTES = 2 * CHUNK_COLUMNS + 16, BYTES = 8 * TILES * ROW_BYTES;

    u32 memory, first_row, lane;

    // Columns past the inner dimension become zeros, as their weights are. Rows past the last keep what lies there.
    DEVICE void fetch(const Weights& w, const Product& p, u32 chunk) const {
        const u32 column = chunk * CHUNK_COLUMNS + lane % 16 * 8;
        const bool present = column < w.inner;
        const Element* from = p.x + (u64)(first_row + lane / 16) * w.inner + (present ? column : 0);
        ROLLED for (u32 row = lane / 16; row < min(8 * TILES, p.rows - first_row); row += 2, from += 2 * w.inner) {
            copy_async(memory + row * ROW_BYTES + lane % 16 * 16, from, present);
        }
    }

    // Waits for the fetch. Each four words serve two steps.
    DEVICE void take(u32 (&x)[TILES][STEPS / 2][4]) const {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncwarp();
        UNROLL for (u32 t = 0; t < TILES; t++) {
            UNROLL for (u32 i = 0; i < STEPS / 2; i++) {
                load_matrices(x[t][i], memory + (8 * t + lane % 8) * ROW_BYTES + (4 * i + lane / 8) * 16);
            }
        }
        __syncwarp();
    }
};

// A block multiplies one tile with `8 * TILES` rows. A chain cannot be split, but widening can: the warps take the
// chunks in turn, each widens its own while others multiply, and the sums go from warp to warp.
template <u32 TILES> DEVICE void product(const Weights& w, const Product& p) {
    constexpr u32 LAPS_AHEAD = 4;
    __shared__ float4 relayed[TILES][32];
    __shared__ uint4 staging[WARPS][StagedRows<TILES>::BYTES / 16];
    admit_next_kernel();
    // Blocks of the same tile are neighbours, so that they find it in L2.
    const u32 row_blocks = (p.rows + 8 * TILES - 1) / (8 * TILES);
    const u32 tile = blockIdx.x / row_blocks, first_row = blockIdx.x % row_blocks * 8 * TILES;
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const StagedRows<TILES> rows = {shared_address(staging[warp]), first_row, lane};
    Share share = {};
    if (warp < w.chunks()) share.load(w.at(tile, warp), lane);
    UNROLL for (u32 lap = 1; lap < LAPS_AHEAD; lap++) prefetch(w, tile, warp + lap * WARPS, lane);
    await_earlier_kernels();
    if (warp < w.chunks()) rows.fetch(w, p, warp);

    float sums[TILES][4] = {};
    ROLLED for (u32 chunk = warp; chunk < w.chunks(); chunk += WARPS) {
        u32 x[TILES][STEPS / 2][4], weights[STEPS][4];
        UNROLL for (u32 step = 0; step < STEPS; step++) share.widen(step, weights[step]);
        // Keeps the compiler from putting the widening off until this warp's turn.
        UNROLL for (u32 i = 0; i < 4 * STEPS; i++) asm volatile("" : "+r"(weights[i / 4][i % 4]));
        rows.take(x);
        if (chunk + WARPS < w.chunks()) {
            share.load(w.at(tile, chunk + WARPS), lane);
            rows.fetch(w, p, chunk + WARPS);
        }
        prefetch(w, tile, chunk + LAPS_AHEAD * WARPS, lane);

        if (chunk > 0) await_turn(warp);
        UNROLL for (u32 t = 0; t < TILES; t++) {
            const float4 four = chunk > 0 ? relayed[t][lane] : float4{};
            sums[t][0] = four.x, sums[t][1] = four.y, sums[t][2] = four.z, sums[t][3] = four.w;
        }
        UNROLL for (u32 step = 0; step < STEPS; step++) {
            UNROLL for (u32 t = 0; t < TILES; t++) {
                multiply_add(sums[t], weights[step], x[t][step / 2][step % 2 * 2], x[t][step / 2][step % 2 * 2 + 1]);
            }
        }
        if (chunk + 1 < w.chunks()) {
            UNROLL for (u32 t = 0; t < TILES; t++) relayed[t][lane] = {sums[t][0], sums[t][1], sums[t][2], sums[t][3]};
            pass_to((warp + 1) % WARPS);
        }
    }

    if (warp != (w.chunks() - 1) % WARPS) return;
    UNROLL for (u32 i = 0; i < 4 * TILES; i++) {
        const u32 t = i / 4, group = i % 4 / 2;
        const u32 row = first_row + 8 * t + lane % 4 * 2 + i % 2, output = w.output(tile, group, lane);
        if (row >= p.rows || output >= w.outputs) continue;
        const u64 index = (u64)row * p.stride + w.first + output;
        float sum = sums[t][i % 4];
        if (p.epilogue != GATE) {
            if (p.epilogue == ADD) sum += ((float*)p.out)[index];
            if (p.bias) sum += p.bias[w.first + output];
            ((float*)p.out)[index] = sum;
        } else if (group == 0) {
            ((Element*)p.out)[index] = narrow(gated(sum, sums[t][i % 2 + 2]));
        }
    }
}

#define PRODUCT(TILES) \
    KERNEL __launch_bounds__(32 * WARPS, TILES == 4 ? 3 : 4) product_##TILES(const Weights w, const Product p) { product<TILES>(w, p); }

PRODUCT(1)
PRODUCT(2)
PRODUCT(4)
