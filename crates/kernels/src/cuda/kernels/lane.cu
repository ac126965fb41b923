// How far a lane of a run has come: see run.rs. Mirrors `DeviceLane` in lanes.rs.
struct Lane {
    // The tokens that it has gained, and then its draft.
    u32* tokens;
    u32 first_row, rows;
    // Its last token, the picks that have counted, and those that have not.
    u32 last, gained, lag;
    // The rows of this step that have their pick.
    u32 rows_done;
};
