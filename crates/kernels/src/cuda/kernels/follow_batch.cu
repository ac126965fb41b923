// Moves the spans of a batch to where their sequences are. Works left without tiles change no bit of a result.

// A row as it was planned. Mirrors `Follower` in batch.rs.
struct Follower {
    u32 sequence_id, row_in_span, slot, table;
};

// `blockIdx.y` is the KV group. Each has `rows` followers and `padded_rows` places. `works` and `shared_rows` are those
// of all groups.
KERNEL follow_batch(const SequenceProgress* sequences, const Follower* followers, u32 rows, u32 padded_rows,
                    Work* works, u32 work_count, Row* shared_rows, u32 shared_row_count, u32* tokens, u32* positions,
                    u32* places, const u32* tables) {
    await_earlier_kernels();
    const u32 i = blockIdx.x * blockDim.x + threadIdx.x, group = blockIdx.y;
    if (i < rows) {
        const Follower row = followers[group * rows + i];
        const SequenceProgress sequence = sequences[row.sequence_id];
        const u32 slot = row.slot - checked(sequence.lag, row.slot + 1);
        places[group * padded_rows + i] = tables[row.table + slot / 64] * 64 + slot % 64;
        if (group == 0) positions[i] -= sequence.lag;
        if (group == 0 && tokens[i] == NONE) {
            tokens[i] = row.row_in_span ? sequence.tokens[sequence.accepted + checked(row.row_in_span, sequence.rows) - 1]
                                        : sequence.last;
        }
    }
    auto move_back = [&](u32 row, u32& slot, u32& length) {
        const u32 lag = sequences[followers[row].sequence_id].lag;
        slot -= lag, length -= lag;
    };
    if (group == 0 && i < work_count) move_back(works[i].first_row, works[i].first_slot, works[i].length);
    if (group == 0 && i < shared_row_count) move_back(shared_rows[i].index, shared_rows[i].slot, shared_rows[i].length);
}
