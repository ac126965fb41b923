// Weights of 16 bits, as `lay_out_tiles` leaves them. This stands in for quantized.cu, so one kernel serves all types.

constexpr u32 PANEL_BYTES = 16 * 64 * sizeof(Element);

// What one lane needs of a panel.
struct Share {
    uint4 steps[4];

    DEVICE void load(const char* panel, u32 lane) {
        UNROLL for (u32 step = 0; step < 4; step++) steps[step] = ((const uint4*)panel)[32 * step + lane];
    }

    DEVICE void widen(u32 step, u32 (&weights)[4]) const {
        weights[0] = steps[step].x, weights[1] = steps[step].y, weights[2] = steps[step].z, weights[3] = steps[step].w;
    }
};
