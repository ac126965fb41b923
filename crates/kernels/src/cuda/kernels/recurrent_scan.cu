// Takes the matrices through a span's chunks, one after another. `blockIdx.y` is the span.
//
// A block has some tiles of one value head. Each warp but the last keeps a tile of Sᵀ in its sums, which are also the left
// operand of the next chunk. The last warp brings the records into a ring, and then logs the span.

constexpr u32 KEY_STEPS = KEY_DIM / 16;

// Rows `l / 4` and `l / 4 + 8` of a lane's sums stand for neighbouring value columns, so that it moves them as a pair.
DEVICE u32 lane_first_column() { return threadIdx.x % 32 / 4 * 2; }

// Calls `use` for each of a lane's four pairs, with the index of its first value in the sums. The second is 2 further.
template <class Use> DEVICE void for_each_pair(Use use) {
    UNROLL for (u32 pair = 0; pair < 4; pair++) use(pair / 2 * 4 + pair % 2);
}

struct StateTile {
    Sums sums[KEY_STEPS];
    // Of the lane's first pair, in a page.
    u32 offset;

    DEVICE StateTile(const Sequence& sequence, u32 tile)
        : offset(sequence.layer.matrices_start + 4 * (tile * KEY_DIM * TILE_COLUMNS + lane_first_column())) {
        UNROLL for (u32 step = 0; step < KEY_STEPS; step++) {
            for_each_pair([&](u32 i) {
                const float2 pair = *place(sequence.page, step, i);
                sums[step][i] = pair.x, sums[step][i + 2] = pair.y;
            });
        }
    }

    DEVICE float2* place(char* page, u32 step, u32 i) const {
        return (float2*)(page + offset) + (16 * step + sum_column(i)) * (TILE_COLUMNS / 2);
    }

    DEVICE void store(char* page) const {
        UNROLL for (u32 step = 0; step < KEY_STEPS; step++) {
            for_each_pair([&](u32 i) { *place(page, step, i) = {sums[step][i], sums[step][i + 2]}; });
        }
    }
};

// The mixing multiplies later tokens by zero, which would not keep a NaN or an infinity from earlier ones. So from a
// column's first such `residual` on, this clears the residuals and puts NaN straight into the readouts and the state.
DEVICE void confine_faults(Sums& residuals, Sums& readouts, float (&kept)[2]) {
    // Larger values would round to infinity.
    auto is_sound = [&](u32 i) { return fabsf(residuals[i]) < 1e38f; };
    bool all_are_sound = true;
    UNROLL for (u32 i = 0; i < 8; i++) all_are_sound &= is_sound(i);
    if (__all_sync(WHOLE_WARP, all_are_sound)) return;
    UNROLL for (u32 column = 0; column < 2; column++) {
        u32 first_fault = CHUNK;
        for_each_pair([&](u32 i) { first_fault = min(first_fault, is_sound(i + 2 * column) ? CHUNK : sum_column(i)); });
        first_fault = min(first_fault, __shfl_xor_sync(WHOLE_WARP, first_fault, 1));
        first_fault = min(first_fault, __shfl_xor_sync(WHOLE_WARP, first_fault, 2));
        for_each_pair([&](u32 i) {
            if (sum_column(i) >= first_fault) residuals[i + 2 * column] = 0.0f, readouts[i + 2 * column] = NAN;
        });
        if (first_fault < CHUNK) kept[column] = NAN;
    }
}

// The formula of recurrent_chunk.cu. A `stage` has the keys, the mixing, and the values of each warp's tile.
DEVICE void take_chunk(StateTile& state, Sums& readouts, u32 stage) {
    const u32 keys = stage, queries = keys + PARTS * KEY_PART_BYTES, mixing = keys + KEYS_BYTES;
    const Carried* values = (const Carried*)__cvta_shared_to_generic(mixing + MIXING_BYTES + threadIdx.x / 32 * VALUES_BYTES);
    auto decay_until = [&](u32 token) { return *(const float*)__cvta_shared_to_generic(mixing + token * MIXING_ROW_BYTES + DECAY_OFFSET); };

    Sums residuals, recalled = {}, queried = {};
    float decays[8], kept[2] = {decay_until(CHUNK - 1), decay_until(CHUNK - 1)};
    for_each_pair([&](u32 i) {
        const float2 pair = load_pair(values + sum_column(i) * TILE_COLUMNS + lane_first_column());
        residuals[i] = pair.x, residuals[i + 2] = pair.y;
        decays[i] = decays[i + 2] = decay_until(sum_column(i));
    });
    UNROLL for (u32 step = 0; step < KEY_STEPS; step++) {
        const Operand tile = Operand::of(state.sums[step]);
        auto load = [&](u32 part) { return Operand::load<Operand::RIGHT_TRANSPOSED>(part + 32 * step, KEY_ROW_BYTES, KEY_PART_BYTES); };
        if (KIND == DeltaNet) multiply_parts(recalled, tile, load(keys));
        multiply_parts(queried, tile, load(queries));
    }
    const Operand to_readout = Operand::load<Operand::RIGHT>(mixing, MIXING_ROW_BYTES, MIXING_PART_BYTES);
    const Operand to_update = Operand::load<Operand::RIGHT>(mixing + PARTS * MIXING_PART_BYTES, MIXING_ROW_BYTES, MIXING_PART_BYTES);
    UNROLL for (u32 i = 0; i < 8; i++) {
        if (KIND == DeltaNet) residuals[i] = fmaf(-decays[i], recalled[i], residuals[i]);
    }
    confine_faults(residuals, queried, kept);

    const Operand mixed = Operand::of(residuals);
    Sums updates = {}, within_chunk = {};
    multiply_parts(updates, mixed, to_update);
    multiply_parts(within_chunk, mixed, to_readout);
    const Operand update = Operand::of(updates);
    UNROLL for (u32 step = 0; step < KEY_STEPS; step++) {
        // Tensor cores cut their sums off instead of rounding them, which would shrink a state that they added to.
        Sums added = {};
        multiply_parts(added, update, Operand::load<Operand::RIGHT>(keys + 32 * step, KEY_ROW_BYTES, KEY_PART_BYTES));
        UNROLL for (u32 i = 0; i < 8; i++) state.sums[step][i] = fmaf(kept[i / 2 % 2], state.sums[step][i], added[i]);
    }
    UNROLL for (u32 i = 0; i < 8; i++) readouts[i] = fmaf(decays[i], queried[i], within_chunk[i]);
}

struct ScanBlock {
    const Sequence& sequence;
    const int base;
    const u32 tiles, stages;
    Ring ring;

    DEVICE u32 stage_bytes() const { return KEYS_BYTES + MIXING_BYTES + tiles * VALUES_BYTES; }
    DEVICE u32 stage() const { return stages + ring.stage * stage_bytes(); }

    DEVICE void copy(u32 offset, const char* from, u32 bytes) const {
        const u32 to = stage() + offset;
#if HOPPER
        copy_bytes(to, from, bytes, ring, EVICT_NORMALLY);
#else
        for (u32 byte = threadIdx.x % 32 * 16; byte < bytes; byte += 32 * 16) copy_async(to + byte, from + byte);
#endif
    }

    DEVICE void load_records() {
        const Recurrent& layer = sequence.layer;
        const u32 first_tile = blockIdx.x * tiles, head = first_tile * TILE_COLUMNS / layer.value_dim;
        const u32 key_head = layer.has_tiled_heads ? head % layer.key_heads : head / (layer.value_heads / layer.key_heads);
        await_earlier_kernels();
#if HOPPER
        if (!is_elected()) return;
#endif
        u32 chunk = sequence.span.first_chunk;
        ROLLED for (int start = base; start < sequence.end; start += CHUNK, chunk++, ring.advance()) {
            const Record record(layer, chunk);
            ring.await_free();
            if (HOPPER) ring.fill_with(stage_bytes());
            copy(0, record.keys(key_head), KEYS_BYTES);
            copy(KEYS_BYTES, record.mixing(head), MIXING_BYTES);
            copy(KEYS_BYTES + MIXING_BYTES, record.values(first_tile), tiles * VALUES_BYTES);
            if (!HOPPER) ring.fill_when_copied();
        }
    }

    // The prepare kernel has read the rows that this overwrites.
    DEVICE void log_span() const {
        const int start = max(sequence.first, base_after(base, sequence.confirmed()) - (TAPS - 1));
        write_log(sequence, sequence.page, start, sequence.end, blockIdx.x * 32 + threadIdx.x % 32, gridDim.x * 32);
    }

    // Takes the chunks from `start` on that begin before `end`.
    DEVICE void take_chunks(StateTile& state, u32 tile, int start, int end) {
        const u32 width = sequence.layer.value_width(), rows = sequence.span.rows;
        int first_row_in_span = start - sequence.first;
        Carried* to = (Carried*)sequence.layer.readouts + tile * TILE_COLUMNS + lane_first_column();
        to += ((long long)sequence.span.first_row + first_row_in_span) * width;
        // A stage is released only once its chunk is done. An arrival can overtake the loads just before it.
        const bool releases = threadIdx.x % 32 == 0;
        Ring taken = ring;
        bool is_full = false, has_taken = false;
        ROLLED for (; start < end; start += CHUNK, first_row_in_span += CHUNK, to += CHUNK * width) {
            taken.release(releases && has_taken);
            if (!is_full) ring.await_full();
            taken = ring, has_taken = true;
            const u32 current_stage = stage();
            ring.advance();
            // A barrier answers slowly, so the next stage's is asked a chunk ahead.
            is_full = ring.is_full();
            Sums readouts;
            take_chunk(state, readouts, current_stage);
            __syncwarp();
            for_each_pair([&](u32 i) {
                if (first_row_in_span + sum_column(i) < rows) store_pair(to + sum_column(i) * width, readouts[i], readouts[i + 2]);
            });
        }
        taken.release(releases && has_taken);
    }

    DEVICE void scan() {
        const u32 tile = blockIdx.x * tiles + threadIdx.x / 32, own_target = sequence.span.snapshots;
        StateTile state(sequence, tile);
        // It stops at the base of each target to store the matrices, and last at the span's end.
        int position = base;
        ROLLED for (u32 target = 0; target <= own_target + 1; target++) {
            const int stop = target > own_target ? sequence.end : base_after(base, sequence.target_position(target));
            await_earlier_kernels();
            take_chunks(state, tile, position, stop);
            position = stop;
            if (target < own_target || (target == own_target && stop > base)) state.store(sequence.target_page(target));
        }
    }
};

// Many short spans are bound by reading their matrices, so two blocks share a multiprocessor where registers allow.
// Three would spill, and were slower.
KERNEL __launch_bounds__(32 * (MAX_SCAN_TILES + 1), KEY_DIM <= 128 && PARTS == 1 ? 2 : 1) scan_chunks(const Recurrent layer) {
    __shared__ u64 barriers[2 * MAX_STAGES];
    admit_next_kernel();
    const StateSpan span = layer.spans[blockIdx.y];
    if (span.rows == 0) return;
    const Sequence sequence(layer, span);
    // The shuffles keep the compiler from working these addresses out again for each chunk.
    const u32 stages = from_first_lane(shared_address(shared_memory()));
    const Ring ring{from_first_lane(shared_address(barriers)), layer.stages};
    ScanBlock block{sequence, read_base(sequence), blockDim.x / 32 - 1, stages, ring};
    block.ring.prepare(HOPPER ? 1 : 32, block.tiles);
    if (from_first_lane(threadIdx.x / 32) < block.tiles) return block.scan();
    block.load_records();
    __syncwarp();
    block.log_span();
#if !HOPPER
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
