// How the blocks of a grouped product divide it. Only the device knows the groups, so each block works that out itself.

DEVICE u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

// Some pairs of one group, times some tiles of its expert.
struct Work {
    u32 expert, first_member, rows, first_tile, tiles;
    // Whether other works read the same weights.
    bool shares_weights;
};

// Groups are cut into *slices* of up to `max_rows` pairs, and experts into *parts* of up to GROUPED_TILES tiles.
struct WorkList {
    // For each expert, in shared memory: the size of its group, and where its slices end among those of all groups.
    u32 *sizes, *ends;
    u32 experts, tiles;
    u32 part_tiles, parts, count;

    // The whole block calls this once `sizes` is written. Parts are multiples of `granule` tiles.
    DEVICE void prepare(u32 max_rows, u32 granule) {
        __syncthreads();
        if (threadIdx.x < 32) count_slices(max_rows);
        __syncthreads();
        // Few slices get smaller parts, so that all blocks have work until the end.
        const u32 slices = ends[experts - 1];
        const u32 waves = divide_up(slices * divide_up(tiles, GROUPED_TILES), gridDim.x);
        const u32 most_parts = max(waves * gridDim.x / max(slices, 1u), 1u);
        part_tiles = divide_up(divide_up(tiles, most_parts), granule) * granule;
        parts = divide_up(tiles, part_tiles);
        count = slices * parts;
    }

    DEVICE void count_slices(u32 max_rows) const {
        const u32 per_lane = divide_up(experts, 32), first = threadIdx.x * per_lane, last = min(first + per_lane, experts);
        u32 own = 0;
        for (u32 expert = first; expert < last; expert++) own += divide_up(sizes[expert], max_rows);
        u32 end = own;
        UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
            const u32 earlier = __shfl_up_sync(WHOLE_WARP, end, distance);
            if (threadIdx.x >= distance) end += earlier;
        }
        end -= own;
        for (u32 expert = first; expert < last; expert++) ends[expert] = end += divide_up(sizes[expert], max_rows);
    }

    // A whole warp calls this. Neighbouring works share their rows, and follow those with their weights, so L2 has both.
    DEVICE Work at(u32 index) const {
        const u32 slice = index / parts;
        u32 earlier = 0;
        for (u32 expert = threadIdx.x % 32; expert < experts; expert += 32) earlier += ends[expert] <= slice;
        const u32 expert = __reduce_add_sync(WHOLE_WARP, earlier), size = sizes[expert];
        const u32 first_slice = expert ? ends[expert - 1] : 0, slices = ends[expert] - first_slice;
        // A group's slices are about equal. A thin last one would wait for its weights.
        const u32 height = slices == 1 ? size : divide_up(size, slices * ROW_GRANULE) * ROW_GRANULE;
        const u32 first_member = (slice - first_slice) * height;
        // Adding the slice passes the short last part around among the blocks.
        const u32 first_tile = (index + slice) % parts * part_tiles;
        return {expert, first_member, min(height, size - first_member), first_tile, min(part_tiles, tiles - first_tile), slices > 1};
    }

    template <class Visit> DEVICE void each(Visit visit) const {
        ROLLED for (u32 index = blockIdx.x; index < count; index += gridDim.x) visit(at(index));
    }
};
