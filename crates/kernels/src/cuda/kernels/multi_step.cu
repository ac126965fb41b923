// How far a sequence of a multi-step decode has come: see multi_step/mod.rs. Mirrored in cuda/multi_step.rs.
struct SequenceProgress {
    // Its accepted tokens, and then its draft.
    u32* tokens;
    u32 first_row, rows;
    // Its last token, and how many of its rows were accepted and rejected.
    u32 last, accepted, lag;
    // The rows of this step that have been sampled.
    u32 rows_done;
};
