// Makes the record of every chunk at once: all of a layer that does not depend on its matrices.
//
// `blockIdx.y` is the chunk. The first blocks in x each take a key head with up to PREPARED_HEADS of its value heads, and
// the others a run of value columns. What a record has for tokens past the span's end is unspecified.

// A warp convolves 128 channels at a time for WARP_TOKENS tokens, which changes no bit. The block's two halves take
// different channels.
constexpr u32 WARP_CHANNELS = 128;

template <u32 WARP_TOKENS> DEVICE u32 warp_first_token() { return threadIdx.x / 32 * WARP_TOKENS % CHUNK; }
template <u32 WARP_TOKENS> DEVICE u32 warp_half() { return threadIdx.x / 32 * WARP_TOKENS / CHUNK; }

// silu(conv) of four channels, for the warp's tokens of the chunk at `start`.
template <u32 WARP_TOKENS>
DEVICE void convolve(float4 (&out)[WARP_TOKENS], const Sequence& sequence, int start, u32 channel) {
    const Recurrent& layer = sequence.layer;
    float4 taps[TAPS + 1], inputs[TAPS - 1 + WARP_TOKENS];
    UNROLL for (u32 i = 0; i <= TAPS; i++) taps[i] = *(const float4*)(layer.conv + i * layer.channels + channel);
    load_inputs(inputs, sequence, start + (int)warp_first_token<WARP_TOKENS>() - (TAPS - 1), sequence.end, channel);
    UNROLL for (u32 token = 0; token < WARP_TOKENS; token++) {
        float4 sum = taps[TAPS];
        UNROLL for (u32 i = 0; i < TAPS; i++) {
            const float4 w = taps[i], x = inputs[token + i];
            sum = {fmaf(w.x, x.x, sum.x), fmaf(w.y, x.y, sum.y), fmaf(w.z, x.z, sum.z), fmaf(w.w, x.w, sum.w)};
        }
        out[token] = {silu(sum.x), silu(sum.y), silu(sum.z), silu(sum.w)};
    }
}

template <u32 WARP_TOKENS>
DEVICE void prepare_values(const Sequence& sequence, int start, const Record& record, u32 block) {
    const u32 column = (2 * block + warp_half<WARP_TOKENS>()) * WARP_CHANNELS + threadIdx.x % 32 * 4;
    if (column >= sequence.layer.value_width() || start + (int)warp_first_token<WARP_TOKENS>() >= sequence.end) return;
    float4 values[WARP_TOKENS];
    convolve(values, sequence, start, sequence.layer.v_channel + column);
    Carried* to = (Carried*)record.values(column / TILE_COLUMNS) + warp_first_token<WARP_TOKENS>() * TILE_COLUMNS + column % TILE_COLUMNS;
    UNROLL for (u32 token = 0; token < WARP_TOKENS; token++) store_four(to + token * TILE_COLUMNS, values[token]);
}

// Writes a key head's k and q to `shared`, and to `recorded` unless that is null.
template <u32 WARP_TOKENS>
DEVICE void prepare_keys(const Sequence& sequence, int start, u32 key_head, char* shared, char* recorded) {
    constexpr u32 PASSES = (KEY_DIM + WARP_CHANNELS - 1) / WARP_CHANNELS;
    if (start + (int)warp_first_token<WARP_TOKENS>() >= sequence.end) return;
    const bool is_query = warp_half<WARP_TOKENS>();
    const u32 first_channel = (is_query ? sequence.layer.q_channel : sequence.layer.k_channel) + key_head * KEY_DIM;
    auto dimension = [](u32 pass) { return pass * WARP_CHANNELS + threadIdx.x % 32 * 4; };
    float4 heads[PASSES][WARP_TOKENS] = {};
    UNROLL for (u32 pass = 0; pass < PASSES; pass++) {
        if (dimension(pass) < KEY_DIM) convolve(heads[pass], sequence, start, first_channel + dimension(pass));
    }
    UNROLL for (u32 token = 0; token < WARP_TOKENS; token++) {
        float scale = 1.0f;
        if (KIND == DeltaNet) {
            float squares = 0;
            UNROLL for (u32 pass = 0; pass < PASSES; pass++) squares += sum_of_squares(heads[pass][token]);
            scale = rsqrtf((warp_sum(squares) + 1e-6f) * (is_query ? KEY_DIM : 1));
        }
        UNROLL for (u32 pass = 0; pass < PASSES; pass++) {
            if (dimension(pass) >= KEY_DIM) continue;
            float4 x = heads[pass][token];
            x = {x.x * scale, x.y * scale, x.z * scale, x.w * scale};
            UNROLL for (u32 part = 0; part < PARTS; part++) {
                const u32 offset = (warp_first_token<WARP_TOKENS>() + token) * KEY_ROW_BYTES + (is_query * PARTS + part) * KEY_PART_BYTES + 2 * dimension(pass);
                const uint2 four = {take_part(x.x, x.y), take_part(x.z, x.w)};
                *(uint2*)(shared + offset) = four;
                if (recorded) *(uint2*)(recorded + offset) = four;
            }
        }
    }
}

// Entry [t][s] is k[t]·k[s] in the first matrix, and q[t]·k[s] in the second.
typedef float KeyProducts[2][CHUNK][CHUNK];

// The first two warps call this.
DEVICE void multiply_keys(KeyProducts& products, u32 keys) {
    const u32 matrix = threadIdx.x / 32;
    Sums sums = {};
    UNROLL for (u32 step = 0; step < KEY_DIM / 16; step++) {
        const u32 k = keys + 32 * step;
        multiply_parts(sums, Operand::load<Operand::LEFT>(k + matrix * PARTS * KEY_PART_BYTES, KEY_ROW_BYTES, KEY_PART_BYTES),
                       Operand::load<Operand::RIGHT_TRANSPOSED>(k, KEY_ROW_BYTES, KEY_PART_BYTES));
    }
    UNROLL for (u32 i = 0; i < 8; i++) products[matrix][threadIdx.x % 32 / 4 + i / 2 % 2 * 8][sum_column(i)] = sums[i];
}

// What a token does to one value head.
struct Gates {
    // The second scales the token's update: sigmoid(b), or for Mamba-2 dt.
    float decay, strength, skip;

    static DEVICE Gates of(float4 head, float a, float b) {
        const float x = rounded(a) + head.y, dt = x > 20.0f ? x : log1pf(expf(x));
        return {expf(head.x * dt), KIND == DeltaNet ? 1.0f / (1.0f + expf(-rounded(b))) : dt, head.z};
    }
};

DEVICE void store_mixing(char* to, float (&row)[CHUNK]) {
    UNROLL for (u32 i = 0; i < 2 * PARTS; i++) {
        float* x = row + i % 2 * 8;
        ((uint4*)to)[i] = {take_part(x[0], x[1]), take_part(x[2], x[3]), take_part(x[4], x[5]), take_part(x[6], x[7])};
    }
}

// Sixteen lanes make a value head's mixing, each the row of its own token `s`. Nothing is stored if `mixing` is null.
//
// Without decay, the updates u solve u[t] = strength[t] (r[t] − Σ k[t]·k[s] u[s]) over s < t. Decay scales what r[s]
// gives to a token t by the decays between the two. These are multiplied up, since a quotient fails when decay is strong.
DEVICE void prepare_mixing(const KeyProducts& products, const Gates& gates, char* mixing) {
    const u32 s = threadIdx.x % CHUNK;
    float to_readout[CHUNK], to_update[CHUNK], decay_until_own = 1.0f, decay_since_own = 1.0f;
    UNROLL for (u32 t = 0; t < CHUNK; t++) {
        const float decay = __shfl_sync(WHOLE_WARP, gates.decay, t, CHUNK);
        if (t <= s) decay_until_own *= decay;
        else decay_since_own *= decay;
        float read = 0;
        if (KIND == DeltaNet) {
            float known = 0;
            UNROLL for (u32 earlier = 0; earlier < t; earlier++) known = fmaf(products[0][t][earlier], to_update[earlier], known);
            const float strength = __shfl_sync(WHOLE_WARP, gates.strength, t, CHUNK);
            to_update[t] = t < s ? 0.0f : t == s ? strength : -strength * known;
            UNROLL for (u32 earlier = 0; earlier <= t; earlier++) read = fmaf(products[1][t][earlier], to_update[earlier], read);
        } else {
            to_update[t] = t == s ? gates.strength : 0.0f;
            read = fmaf(products[1][t][s], gates.strength, t == s ? gates.skip : 0.0f);
        }
        to_readout[t] = t < s ? 0.0f : read * decay_since_own;
    }
    UNROLL for (u32 t = 0; t < CHUNK; t++) to_update[t] *= decay_since_own;
    if (!mixing) return;
    char* row = mixing + s * MIXING_ROW_BYTES;
    store_mixing(row, to_readout);
    store_mixing(row + PARTS * MIXING_PART_BYTES, to_update);
    *(float4*)(row + DECAY_OFFSET) = {decay_until_own};
}

// Takes the value heads of `key_head` from its `first_reader`th on.
template <u32 WARP_TOKENS>
DEVICE void prepare_heads(const Sequence& sequence, int start, const Record& record, u32 key_head, u32 first_reader) {
    char* const shared = shared_memory();
    KeyProducts& products = *(KeyProducts*)(shared + KEYS_BYTES);
    const Recurrent& layer = sequence.layer;
    const u32 readers = layer.value_heads / layer.key_heads, last_reader = min(readers, first_reader + PREPARED_HEADS) - 1;
    // The last warps make the mixing, since in an open chunk they are the likeliest to have no tokens to convolve.
    const u32 warp_reader = first_reader + (blockDim.x - 1 - threadIdx.x) / 32 * 2;
    const u32 reader = warp_reader + threadIdx.x % 32 / CHUNK, own_reader = min(reader, last_reader);
    const bool warp_has_head = warp_reader <= last_reader;
    const u32 head = layer.has_tiled_heads ? own_reader * layer.key_heads + key_head : key_head * readers + own_reader;
    const float4 weights = layer.heads[head];
    const int position = start + threadIdx.x % CHUNK;

    prepare_keys<WARP_TOKENS>(sequence, start, key_head, shared, first_reader == 0 ? record.keys(key_head) : nullptr);
    await_earlier_kernels();
    float2 a_and_b = {};
    if (warp_has_head) a_and_b = load_two_inputs(sequence, position, layer.logged_width - layer.value_heads + head, layer.channels + head);
    __syncthreads();
    if (threadIdx.x < 64) multiply_keys(products, shared_address(shared));
    const Gates gates = warp_has_head ? Gates::of(weights, a_and_b.x, a_and_b.y) : Gates{};
    __syncthreads();
    if (warp_has_head) prepare_mixing(products, gates, reader == own_reader ? record.mixing(head) : nullptr);
}

// Gives their base and log to the snapshots that lie in the chunk at `start`. The scan gives them their matrices.
DEVICE void begin_snapshots(const Sequence& sequence, int base, int start) {
    for (u32 snapshot = 0; snapshot < sequence.span.snapshots; snapshot++) {
        const int position = sequence.target_position(snapshot);
        if (base_after(base, position) != start) continue;
        char* page = sequence.target_page(snapshot);
        const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
        await_earlier_kernels();
        if (thread == 0) *(u32*)page = start;
        write_log(sequence, page, max(start - (TAPS - 1), 0), position, thread, gridDim.x * blockDim.x);
    }
}

template <u32 THREADS> DEVICE void prepare_chunks(const Recurrent& layer) {
    constexpr u32 WARP_TOKENS = 2 * CHUNK * 32 / THREADS;
    admit_next_kernel();
    const StateSpan span = layer.chunks[blockIdx.y];
    if (span.rows == 0) return;
    const Sequence sequence(layer, span);
    const int base = read_base(sequence), start = base + (blockIdx.y - span.first_chunk) * CHUNK;
    if (start < sequence.end) {
        const Record record(layer, checked(blockIdx.y, layer.record_count));
        const u32 blocks_per_key_head = (layer.value_heads / layer.key_heads + PREPARED_HEADS - 1) / PREPARED_HEADS;
        const u32 key_head = blockIdx.x / blocks_per_key_head;
        if (key_head < layer.key_heads) prepare_heads<WARP_TOKENS>(sequence, start, record, key_head, blockIdx.x % blocks_per_key_head * PREPARED_HEADS);
        else prepare_values<WARP_TOKENS>(sequence, start, record, blockIdx.x - layer.key_heads * blocks_per_key_head);
    }
    begin_snapshots(sequence, base, start);
}

KERNEL __launch_bounds__(128) prepare_chunks_128(const Recurrent layer) { prepare_chunks<128>(layer); }
KERNEL __launch_bounds__(512, 1) prepare_chunks_512(const Recurrent layer) { prepare_chunks<512>(layer); }
