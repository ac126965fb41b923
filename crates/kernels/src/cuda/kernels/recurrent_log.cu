// The inputs of a layer with matrices, which come from the log before a span's first row and from the batch after it.

#if defined(FORMAT_F32)
typedef float4 FourElements;
DEVICE float4 widen_four(FourElements x) { return x; }
DEVICE float4 rounded(float4 x) { return x; }
#else
typedef uint2 FourElements;
DEVICE float4 widen_four(FourElements x) { return {widen(x.x), widen(x.x >> 16), widen(x.y), widen(x.y >> 16)}; }
DEVICE float4 rounded(float4 x) { return widen_four({narrow_pair(x.x, x.y), narrow_pair(x.z, x.w)}); }
#endif

// The position at which the page's matrices stand.
DEVICE int read_base(const Sequence& sequence) {
    return sequence.first - checked(sequence.first - *(const u32*)sequence.page, MAX_REPLAYED + 1);
}

// `StateLayout::base_after`.
DEVICE int base_after(int base, int confirmed) { return base + max(confirmed - base, 0) / CHUNK * CHUNK; }

// Where the batch has a column of the log for the span's first row, and the distance to the next row.
struct InputColumn {
    const float* first;
    u32 stride;

    DEVICE InputColumn(const Sequence& sequence, u32 column) {
        const Recurrent& layer = sequence.layer;
        const bool is_per_head = column >= layer.channels;
        stride = is_per_head ? layer.per_head_stride : layer.stride;
        first = is_per_head ? layer.per_head + (column - layer.channels) : layer.rows + layer.conv_column + column;
        first += (u64)sequence.span.first_row * stride;
    }

    DEVICE const float* in_row(int row_in_span) const { return first + (long long)row_in_span * stride; }
};

// Four columns of the positions from `start` on, as the log holds them. Those before 0 are zeros, and those from `end`
// on unspecified. It waits for the block's turn between the log and the batch.
template <int COUNT> DEVICE void load_inputs(float4 (&inputs)[COUNT], const Sequence& sequence, int start, int end, u32 column) {
    const InputColumn batch(sequence, column);
    const float* const first_row = batch.in_row(start - sequence.first);
    const int logged_count = sequence.first - start, count = end - start;
    if (logged_count <= 0) {
        await_earlier_kernels();
        UNROLL for (int i = 0; i < COUNT; i++) inputs[i] = *(const float4*)(first_row + (u32)min(i, count - 1) * batch.stride);
    } else {
        FourElements logged[COUNT] = {};
        UNROLL for (int i = 0; i < COUNT; i++) {
            const Element* from = sequence.layer.logged_row(sequence.page, start + i) + column;
            if (start + i >= 0 && i < logged_count) logged[i] = *(const FourElements*)from;
        }
        await_earlier_kernels();
        UNROLL for (int i = 0; i < COUNT; i++) {
            inputs[i] = widen_four(logged[i]);
            if (i >= logged_count && i < count) inputs[i] = *(const float4*)(first_row + (u32)i * batch.stride);
        }
    }
    UNROLL for (int i = 0; i < COUNT; i++) inputs[i] = rounded(inputs[i]);
}

// Two single columns of one position, not yet rounded. The block must have its turn.
DEVICE float2 load_two_inputs(const Sequence& sequence, int position, u32 first_column, u32 second_column) {
    if (position >= sequence.end) return {};
    if (position < sequence.first) {
        const Element* row = sequence.layer.logged_row(sequence.page, position);
        return {widen(row[first_column]), widen(row[second_column])};
    }
    auto load = [&](u32 column) { return *InputColumn(sequence, column).in_row(position - sequence.first); };
    return {load(first_column), load(second_column)};
}

// Writes the inputs of the positions from `start` to `end` into the log of `page`, as one of so many threads.
DEVICE void write_log(const Sequence& sequence, char* page, int start, int end, u32 thread, u32 threads) {
    constexpr int BATCH = 4;
    const u32 width = sequence.layer.logged_width;
    for (u32 column = 4 * thread; column < width; column += 4 * threads) {
        ROLLED for (int position = start; position < end; position += BATCH) {
            float4 inputs[BATCH];
            load_inputs(inputs, sequence, position, end, column);
            UNROLL for (int i = 0; i < BATCH; i++) {
                Element* to = sequence.layer.logged_row(page, position + i) + column;
                if (position + i < end) store_four(to, zero_past(inputs[i], column, width));
            }
        }
    }
}
