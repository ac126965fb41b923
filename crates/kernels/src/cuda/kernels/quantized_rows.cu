// The kernels that turn quantized weights into plain rows.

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
KERNEL embed(const Weights w, const u32* tokens, u32 vocabulary, float scale, float* out) {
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
            const float2 scaled = {widen((Element)pair) * scale, widen((Element)(pair >> 16)) * scale};
            if (column < w.inner) *(float2*)(out + (u64)blockIdx.x * w.inner + column) = scaled;
        }
    }
}
