// How the blocks of a grouped product divide it. Only the device knows the groups, so each block works that out itself.

DEVICE u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

// The sum of `x` over this lane and all lower ones.
DEVICE u32 sum_through_lane(u32 x) {
    UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = __shfl_up_sync(WHOLE_WARP, x, distance);
        if (threadIdx.x % 32 >= distance) x += earlier;
    }
    return x;
}

// Some pairs of one group, times some tiles of its expert.
struct Work {
    u32 expert, first_member, rows, first_tile, tiles;
    // Whether other works read the same weights.
    bool shares_weights;

    // Lets the compiler know that a warp's lanes agree. They have all read it when this returns.
    DEVICE Work as_uniform() const {
        return {from_first_lane(expert), from_first_lane(first_member), from_first_lane(rows), from_first_lane(first_tile),
                from_first_lane(tiles), from_first_lane(shares_weights) != 0};
    }
};

// Passes works from the warp that takes them to the block's others. A work without rows is the end.
struct WorkQueue {
    static constexpr u32 LENGTH = 2;

    u64 barriers[2 * LENGTH];
    Work works[LENGTH];

    DEVICE Ring ring() const { return {shared_address(barriers), LENGTH}; }

    DEVICE void put(const Ring& ring, const Work& work) {
        works[ring.stage] = work;
        asm volatile("{ .reg .b64 s; mbarrier.arrive.shared.b64 s, [%0]; }" ::"r"(ring.full()) : "memory");
    }
};

// Groups are cut into *slices* of up to `max_rows` pairs, and experts into *parts* of up to GROUPED_TILES tiles.
struct WorkList {
    // For each expert, in shared memory: the size of its group, and where its slices end among those of all groups.
    u32 *sizes, *ends;
    u32 experts, tiles;
    // How many works the grid has taken, after each block's first.
    u32* taken;
    WorkQueue& queue;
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
        u32 end = sum_through_lane(own) - own;
        for (u32 expert = first; expert < last; expert++) ends[expert] = end += divide_up(sizes[expert], max_rows);
    }

    // A whole warp calls this. A slice's works are neighbours, and so are an expert's slices, so L2 serves both.
    DEVICE Work at(u32 index) const {
        const u32 slice = index / parts;
        u32 earlier = 0;
        for (u32 expert = threadIdx.x % 32; expert < experts; expert += 32) earlier += ends[expert] <= slice;
        const u32 expert = __reduce_add_sync(WHOLE_WARP, earlier), size = sizes[expert];
        const u32 first_slice = expert ? ends[expert - 1] : 0, slices = ends[expert] - first_slice;
        // A group's slices are about equal. A thin last one would wait for its weights.
        const u32 height = slices == 1 ? size : divide_up(size, slices * ROW_GRANULE) * ROW_GRANULE;
        const u32 first_member = (slice - first_slice) * height;
        const u32 first_tile = (index - slice * parts) * part_tiles;
        return {expert, first_member, min(height, size - first_member), first_tile, min(part_tiles, tiles - first_tile), slices > 1};
    }

    // Every warp calls this, and one of them `takes` the works. A block takes the next in the list when it is ready for
    // it, so neighbours start together. Dealt out in advance, they would drift too far apart to meet in L2.
    template <class Visit> DEVICE void each(bool takes, Visit visit) const {
        Ring ring = queue.ring();
        ROLLED for (u32 index = blockIdx.x;; ring.advance()) {
            Work work;
            if (takes) {
                work = index < count ? at(index) : Work{};
                ring.await_free();
                if (threadIdx.x % 32 == 0) queue.put(ring, work);
            } else {
                ring.await_full();
                work = queue.works[ring.stage].as_uniform();
                ring.release(threadIdx.x % 32 == 0);
            }
            if (work.rows == 0) return;
            visit(work);
            if (takes) index = gridDim.x + from_first_lane(threadIdx.x % 32 == 0 ? atomicAdd(taken, 1) : 0);
        }
    }
};

// Exact while `a` is below 2^20, in a third of the time that an integer division takes.
DEVICE u32 divide_small(u32 a, u32 b) { return __fdividef(a + 0.5f, b); }

// The same for few rows, where every instruction before the first load counts. A group is one slice. Each warp works
// the list out for itself, from a bit for each expert that has rows.
struct ShortWorkList {
    const u32* sizes;
    u32 tiles;
    // This lane's 32 bits, and how many bits are set up to their end.
    u32 word, end;
    u32 part_tiles, parts, count;

    DEVICE ShortWorkList(const u32* sizes, const u32* chosen, u32 tiles) : sizes(sizes), tiles(tiles), word(chosen[threadIdx.x % 32]) {
        const u32 slices = __reduce_add_sync(WHOLE_WARP, __popc(word));
        end = sum_through_lane(__popc(word));
        const u32 waves = divide_small(slices * divide_up(tiles, GROUPED_TILES) + gridDim.x - 1, gridDim.x);
        const u32 most_parts = max(divide_small(waves * gridDim.x, max(slices, 1u)), 1u);
        part_tiles = divide_small(tiles + most_parts - 1, most_parts);
        parts = divide_small(tiles + part_tiles - 1, part_tiles);
        count = slices * parts;
    }

    DEVICE Work at(u32 index) const {
        const u32 slice = divide_small(index, parts), first_tile = (index - slice * parts) * part_tiles, lane = threadIdx.x % 32;
        const u32 owner = __popc(__ballot_sync(WHOLE_WARP, end <= slice));
        const u32 bits = __shfl_sync(WHOLE_WARP, word, owner), later = __shfl_sync(WHOLE_WARP, end, owner) - slice;
        // The expert's bit is the highest one from which on that many are set.
        const u32 expert = 32 * owner + __popc(__ballot_sync(WHOLE_WARP, __popc(bits >> lane) >= later)) - 1;
        return {expert, 0, sizes[expert], first_tile, min(part_tiles, tiles - first_tile), false};
    }

    template <class Visit> DEVICE void each(bool, Visit visit) const {
        ROLLED for (u32 index = blockIdx.x; index < count; index += gridDim.x) visit(at(index));
    }
};
