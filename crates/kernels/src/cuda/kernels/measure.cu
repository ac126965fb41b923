// For measuring the card and its libraries.

// Values in (-1, 1) whose products round at every step of a sum.
KERNEL fill_with_noise(u32 count, Element* out) {
    take_turn();
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        u64 bits = (i + 1) * 0x9e3779b97f4a7c15;
        bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9;
        out[i] = narrow((int)(bits >> 32) * 0x1p-31f);
    }
}

// Each thread reads 64 bytes. The store keeps the compiler from dropping the loads.
KERNEL read_through(uint4* memory) {
    take_turn();
    uint4* mine = memory + (u64)blockIdx.x * 4 * blockDim.x + threadIdx.x;
    u32 digest = 0;
    UNROLL for (u32 i = 0; i < 4; i++) {
        uint4 words = mine[i * blockDim.x];
        digest ^= words.x ^ words.y ^ words.z ^ words.w;
    }
    if (digest == NONE) mine->x = 0;
}
