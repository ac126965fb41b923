// The formula for a chunk of a layer with matrices, and the *record* that the prepare kernel leaves for the scan.
//
// S is a head's matrix before the chunk, and d[t] the product of the decays of the chunk's tokens up to t. Then
//
//     r[t]       = v[t] − d[t] Sᵀk[t]                         (Mamba-2: v[t])
//     readout[t] = d[t] Sᵀq[t] + Σ r[s] to_readout[s][t]      over s ≤ t
//     next S     = d[last] S + Σ k[t] ⊗ r[s] to_update[s][t]  over s ≤ t
//
// The two triangular *mixing* matrices depend only on the chunk's keys, queries and gates. Nothing of a token t depends
// on a later one, so an open chunk gives the bits that it will give once it is full.

// Tensor cores take bf16 in every format, since a state can outgrow f16. A value is split into as many PARTS, each the
// rounded rest of those before, as give the format's precision. Values and readouts pass between kernels as `Carried`.
#if defined(FORMAT_BF16)
typedef u16 Carried;
DEVICE float2 load_pair(const Carried* from) {
    const u32 pair = *(const u32*)from;
    return {widen(pair), widen(pair >> 16)};
}
DEVICE void store_pair(Carried* to, float low, float high) { *(u32*)to = narrow_pair(low, high); }
DEVICE float4 load_four(const Carried* from) { return widen_four(*(const FourElements*)from); }
#else
typedef float Carried;
DEVICE float2 load_pair(const Carried* from) { return *(const float2*)from; }
DEVICE void store_pair(Carried* to, float low, float high) { *(float2*)to = {low, high}; }
DEVICE float4 load_four(const Carried* from) { return *(const float4*)from; }
#endif
#if defined(FORMAT_F16)
DEVICE void store_four(Carried* to, float4 x) { *(float4*)to = x; }
#endif

// A record has the keys of each key head, the mixing of each value head, and the values of each tile of 16 columns.
// Each of these has a row for every token. Those that tensor cores read end in 16 more bytes, which spread them over
// the banks of shared memory. Mirrors `RecordLayout` in recurrent/record.rs.

// A row has the parts of k, and then those of q.
constexpr u32 KEY_PART_BYTES = 2 * KEY_DIM, KEY_ROW_BYTES = 2 * PARTS * KEY_PART_BYTES + 16;
// A row has the parts of to_readout, those of to_update, and then d in f32.
constexpr u32 MIXING_PART_BYTES = 2 * CHUNK, DECAY_OFFSET = 2 * PARTS * MIXING_PART_BYTES, MIXING_ROW_BYTES = DECAY_OFFSET + 16;
constexpr u32 KEYS_BYTES = CHUNK * KEY_ROW_BYTES, MIXING_BYTES = CHUNK * MIXING_ROW_BYTES;
constexpr u32 TILE_COLUMNS = 16, VALUES_BYTES = CHUNK * TILE_COLUMNS * sizeof(Carried);

struct Record {
    const Recurrent& layer;
    char* start;

    DEVICE Record(const Recurrent& layer, u32 chunk) : layer(layer), start(layer.records + (u64)chunk * layer.record_bytes) {}
    DEVICE char* keys(u32 key_head) const { return start + key_head * KEYS_BYTES; }
    DEVICE char* mixing(u32 head) const { return keys(layer.key_heads) + head * MIXING_BYTES; }
    DEVICE char* values(u32 tile) const { return mixing(layer.value_heads) + tile * VALUES_BYTES; }
};

DEVICE char* shared_memory() {
    extern __shared__ uint4 dynamic_memory[];
    return (char*)dynamic_memory;
}

DEVICE float silu(float x) { return times_sigmoid(x, x); }
DEVICE float sum_of_squares(float4 x) { return fmaf(x.x, x.x, x.y * x.y) + fmaf(x.z, x.z, x.w * x.w); }

// Returns the next part of two values, and leaves their rests.
DEVICE u32 take_part(float& low, float& high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    low -= __uint_as_float(pair << 16), high -= __uint_as_float(pair & 0xffff0000);
    return pair;
}

// A warp's 16 x 16 sums. Value `i` of lane `l` is in row `l / 4 + i / 2 % 2 * 8` and column `i / 4 * 8 + l % 4 * 2 + i % 2`.
typedef float Sums[8];

DEVICE u32 sum_column(u32 i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// A 16 x 16 operand of a product, in parts.
struct Operand {
    u32 parts[PARTS][4];

    // A left operand.
    static DEVICE Operand of(const Sums& sums) {
        Operand operand;
        UNROLL for (u32 i = 0; i < 4; i++) {
            float low = sums[2 * i], high = sums[2 * i + 1];
            UNROLL for (u32 part = 0; part < PARTS; part++) operand.parts[part][i] = take_part(low, high);
        }
        return operand;
    }

    // How a matrix in shared memory is used. The rows of a `RIGHT_TRANSPOSED` one are the columns of the product.
    enum Side { LEFT, RIGHT, RIGHT_TRANSPOSED };

    template <Side SIDE> static DEVICE Operand load(u32 address, u32 row_bytes, u32 part_bytes) {
        const u32 lane = threadIdx.x % 32;
        if (SIDE == RIGHT_TRANSPOSED) address += (lane % 8 + lane / 16 * 8) * row_bytes + lane / 8 % 2 * 16;
        else address += lane % 16 * row_bytes + lane / 16 * 16;
        Operand operand;
        UNROLL for (u32 part = 0; part < PARTS; part++) {
            if (SIDE == RIGHT) load_matrices_transposed(operand.parts[part], address + part * part_bytes);
            else load_matrices(operand.parts[part], address + part * part_bytes);
        }
        return operand;
    }
};

// sums += left × right, without the products of parts that are too small to count.
DEVICE void multiply_parts(Sums& sums, const Operand& left, const Operand& right) {
    UNROLL for (int order = PARTS - 1; order >= 0; order--) {
        UNROLL for (int part = 0; part <= order; part++) {
            const u32 (&a)[4] = left.parts[part], (&b)[4] = right.parts[order - part];
            UNROLL for (u32 half = 0; half < 2; half++) {
                float* four = sums + 4 * half;
                asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                    : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3])
                    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]));
            }
        }
    }
}
