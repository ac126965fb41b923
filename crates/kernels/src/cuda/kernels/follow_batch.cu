// Moves the spans of a batch to where their lanes are. Works that are left without tiles change no bit of a result.

// A row as it was planned. Mirrors `Follower` in batch.rs.
struct Follower {
    u32 lane, row_in_span, slot, table;
};

// `blockIdx.y` is the KV group. Each has `rows` followers and `padded_rows` places, and `works` are those of all groups.
KERNEL follow_batch(const Lane* lanes, const Follower* followers, u32 rows, u32 padded_rows, Work* works, u32 work_count,
                    u32* tokens, u32* positions, u32* places, const u32* tables) {
    await_earlier_kernels();
    const u32 i = blockIdx.x * blockDim.x + threadIdx.x, group = blockIdx.y;
    if (i < rows) {
        const Follower row = followers[group * rows + i];
        const Lane lane = lanes[row.lane];
        const u32 slot = row.slot - checked(lane.lag, row.slot + 1);
        places[group * padded_rows + i] = tables[row.table + slot / 64] * 64 + slot % 64;
        if (group == 0) positions[i] -= lane.lag;
        if (group == 0 && tokens[i] == NONE) {
            tokens[i] = row.row_in_span ? lane.tokens[lane.gained + checked(row.row_in_span, lane.rows) - 1] : lane.last;
        }
    }
    if (group == 0 && i < work_count) {
        const u32 lag = lanes[followers[works[i].first_row].lane].lag;
        works[i].first_slot -= lag, works[i].length -= lag;
    }
}
