// The layers without matrices: a short convolution and a token shift. A thread takes one channel through the rows of
// the chunk `blockIdx.y`, and chunks count from the span's first row.
//
// Only a span's first chunk reaches back into the log. Its threads also write the log, so none waits for another.

// The convolution's input at a position, as the log holds it.
DEVICE float conv_input(const Sequence& sequence, int position, u32 channel) {
    const Recurrent& layer = sequence.layer;
    if (position < 0) return 0.0f;
    if (position < sequence.first) return widen(layer.logged_row(sequence.page, position)[channel]);
    const float* row = layer.rows + sequence.row(position) * layer.stride;
    return rounded(KIND == ShortConv ? row[channel] * row[2 * layer.channels + channel] : row[channel]);
}

DEVICE void write_log(const Sequence& sequence, char* page, int start, int end, u32 channel) {
    for (int position = max(start, 0); position < end; position++) {
        sequence.layer.logged_row(page, position)[channel] = narrow(conv_input(sequence, position, channel));
    }
}

KERNEL convolve_rows(const Recurrent layer) {
    // The rows whose loads are under way at once.
    constexpr int BATCH = 4;
    admit_next_kernel();
    const StateSpan span = layer.chunks[blockIdx.y];
    const u32 channel = blockIdx.x * blockDim.x + threadIdx.x, chunk = blockIdx.y - span.first_chunk;
    if (span.rows == 0 || chunk * CHUNK >= span.rows || channel >= layer.channels) return;
    const Sequence sequence(layer, span);
    const int start = sequence.first + chunk * CHUNK, end = min(start + CHUNK, sequence.end), confirmed = sequence.confirmed();
    float taps[TAPS + 1], inputs[TAPS - 1 + BATCH];
    UNROLL for (u32 i = 0; i <= TAPS; i++) taps[i] = KIND == ShortConv ? layer.conv[i * layer.channels + channel] : 0.0f;
    if (chunk > 0) await_earlier_kernels();
    UNROLL for (int i = 0; i < TAPS - 1; i++) inputs[i] = conv_input(sequence, start - (TAPS - 1) + i, channel);
    await_earlier_kernels();

    ROLLED for (int position = start; position < end; position += BATCH) {
        float gates[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            const float* row = layer.rows + sequence.row(min(position + i, end - 1)) * layer.stride + channel;
            inputs[TAPS - 1 + i] = rounded(KIND == ShortConv ? row[0] * row[2 * layer.channels] : row[0]);
            gates[i] = KIND == ShortConv ? row[layer.gate_column] : 0.0f;
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            float sum = taps[TAPS];
            UNROLL for (u32 tap = 0; tap < TAPS; tap++) sum = fmaf(taps[tap], inputs[i + tap], sum);
            Element* to = layer.out + sequence.row(position + i) * layer.out_stride + channel;
            if (position + i < end) *to = narrow(KIND == ShortConv ? sum * gates[i] : inputs[i]);
        }
        UNROLL for (int i = 0; i < TAPS - 1; i++) inputs[i] = inputs[i + BATCH];
    }

    if (chunk > 0) return;
    for (u32 snapshot = 0; snapshot < span.snapshots; snapshot++) {
        const int position = sequence.target_position(snapshot);
        write_log(sequence, sequence.target_page(snapshot), position - (TAPS - 1), position, channel);
    }
    write_log(sequence, sequence.page, max(sequence.first, confirmed - (TAPS - 1)), sequence.end, channel);
}
