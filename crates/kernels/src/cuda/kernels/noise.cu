// The random numbers of sampling.rs.

DEVICE uint4 philox(const u32 (&seed)[2], uint4 c) {
    UNROLL for (u32 round = 0; round < 10; round++) {
        u64 a = 0xD2511F53ull * c.x, b = 0xCD9E8D57ull * c.z;
        u32 keys[2] = {seed[0] + round * 0x9E3779B9, seed[1] + round * 0xBB67AE85};
        c = {(u32)(b >> 32) ^ c.y ^ keys[0], (u32)b, (u32)(a >> 32) ^ c.w ^ keys[1], (u32)a};
    }
    return c;
}

// `run` holds the bits of the four tokens among which this one lies.
DEVICE float gumbel(uint4 run, u32 token) {
    u32 bits = token & 2 ? (token & 1 ? run.w : run.z) : (token & 1 ? run.y : run.x);
    return -logf(-log1pf(-fminf(((float)bits + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f)));
}
