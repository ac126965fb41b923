// What the kernels of a recurrent layer are told, and how they reach a sequence's state: see state/mod.rs.
//
// A layer's page is written by that layer's kernels alone, so they may read it before their turn.

// KIND is one of these, named as in state/shape.rs.
enum Recurrence { DeltaNet, Mamba2, ShortConv, TokenShift };

// The tokens in a chunk, which is one side of a tensor-core step.
constexpr int CHUNK = 16;

// Mirrors `KernelSpan` in state_tables.rs. One that pads a list has no rows.
struct StateSpan {
    u32 first_row, rows, first_chunk;
    // A *target* is a position and a page for each layer. The span's are its snapshots, and then its own state.
    u32 first_target, snapshots;
};

// Mirrors `RecurrentArguments` in recurrent/arguments.rs.
struct Recurrent {
    char* slabs;
    u64 slab_bytes, page_bytes;
    // The second list has each span once for every chunk that it may need.
    const StateSpan *spans, *chunks;
    const u32 *targets, *positions;
    const float *rows, *per_head;
    // A row of all channels for each tap, and then one of biases.
    const float* conv;
    // For each value head its decay rate, step bias and skip.
    const float4* heads;
    const float* norm_gain;
    // Scratch: a record for each chunk, and for each row what its queries read.
    char *records, *readouts;
    Element* out;
    u32 pages_per_slab, page_count, span_count, layer, target_words;
    u32 stride, per_head_stride, out_stride;
    // Columns of the input rows.
    u32 conv_column, gate_column;
    // Columns of the log. The first three are also channels of the convolution.
    u32 q_channel, k_channel, v_channel, channels, logged_width;
    // In bytes, from the start of a page and from row to row.
    u32 matrices_start, log_start, log_stride;
    u32 key_heads, value_heads, value_dim, has_tiled_heads;
    u32 record_bytes, record_count, stages, norm_width, norm_team;
    float norm_epsilon;

    DEVICE u32 value_width() const { return value_heads * value_dim; }

    DEVICE Element* logged_row(char* page, int position) const {
        return (Element*)(page + log_start + (u32)position % LOG_ROWS * log_stride);
    }
};

// A span with its place in its sequence, which in a multi-step decode only the device knows.
struct Sequence {
    const Recurrent& layer;
    const StateSpan span;
    const int first, end;
    char* const page;

    DEVICE Sequence(const Recurrent& layer, const StateSpan& span)
        : layer(layer), span(span), first(layer.positions[span.first_row]), end(first + span.rows),
          page(target_page(span.snapshots)) {}

    DEVICE const u32* target(u32 index) const { return layer.targets + (span.first_target + index) * layer.target_words; }
    DEVICE int target_position(u32 index) const { return checked(target(index)[0], end + 1); }
    DEVICE int confirmed() const { return target_position(span.snapshots); }

    DEVICE char* target_page(u32 index) const {
        const u32 id = checked(target(index)[1 + layer.layer], layer.page_count);
        return layer.slabs + id / layer.pages_per_slab * layer.slab_bytes + id % layer.pages_per_slab * layer.page_bytes;
    }

    // The batch's row for a position in the span.
    DEVICE u64 row(int position) const { return span.first_row + (position - first); }
};

DEVICE float rounded(float x) { return widen(narrow(x)); }
