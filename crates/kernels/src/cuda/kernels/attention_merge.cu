// Folds the partial results of the lines whose tiles were split among blocks.

// Mirrors `Merge` in schedule/work.rs.
struct Merge {
    u32 row, head, partial, partials;
};

// A line's weight, and a lane's four sums of every slice.
struct MergedSums {
    static constexpr u32 SLICES = HEAD_DIM / SLICE;
    float weight = 0;
    float4 fours[SLICES] = {};

    // By the fold that `lane` has worked out.
    DEVICE void add(const MergedSums& next, const Fold& own_fold, u32 lane) {
        const Fold fold = {__shfl_sync(WHOLE_WARP, own_fold.fade, lane), __shfl_sync(WHOLE_WARP, own_fold.share, lane)};
        weight = fold(weight, next.weight);
        UNROLL for (u32 slice = 0; slice < SLICES; slice++) {
            const float4 sum = fours[slice], part = next.fours[slice];
            fours[slice] = {fold(sum.x, part.x), fold(sum.y, part.y), fold(sum.z, part.z), fold(sum.w, part.w)};
        }
    }
};

// The highest `x` of the lanes from `first` up to this one, without it. If `first` is 0, `earlier` counts too.
DEVICE float best_before(float x, u32 first, float earlier) {
    const float before = __shfl_up_sync(WHOLE_WARP, x, 1);
    float best = threadIdx.x == 0 ? earlier : threadIdx.x == first ? -INFINITY : before;
    UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
        const float other = __shfl_up_sync(WHOLE_WARP, best, distance);
        if (threadIdx.x >= first + distance) best = fmaxf(best, other);
    }
    return best;
}

// A warp takes a line of one KV head.
KERNEL __launch_bounds__(32) merge(const __grid_constant__ Attention attention, const Merge* merges) {
    constexpr u32 SLICES = MergedSums::SLICES, AT_ONCE = 32 / SLICES;
    const Merge line = merges[blockIdx.x];
    const u32 head = blockIdx.y * attention.pool.group.value + line.head, head_dim = attention.pool.head_dim;
    const u32 lane = threadIdx.x, own = 4 * lane % SLICE;
    const float sink = attention.sink(head);
    take_turn();
    if (line.partials == 0) return;
    float best = -INFINITY, partition_best = -INFINITY;
    MergedSums result, partition;
    for (u32 first = 0; first < line.partials; first += AT_ONCE) {
        const u32 count = min(line.partials - first, AT_ONCE), stride = gridDim.y * PARTIAL;
        const float* partials = attention.partials + (u64)(line.partial + first) * stride + blockIdx.y * PARTIAL;
        auto totals_of = [&](u32 i) {
            const bool exists = lane < count && first + i < line.partials;
            return exists ? *(const PartialTotals*)(partials + i * stride + HEAD_DIM) : PartialTotals{-INFINITY, 0, lane < count};
        };
        const PartialTotals totals = totals_of(lane);
        const bool ends_partition = totals_of(lane + 1).starts_partition;
        MergedSums parts[AT_ONCE];
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            UNROLL for (u32 slice = 0; slice < SLICES; slice++) {
                if (i < count) parts[i].fours[slice] = *(const float4*)(partials + i * stride + slice * SLICE + own);
            }
        }
        // Each lane works out the fold of one partial result, and that of its partition if it ends one.
        const u32 ends = __ballot_sync(WHOLE_WARP, ends_partition), start = 32 - __clz(ends & ((1u << lane) - 1));
        float own_best = best_before(totals.best, start, partition_best);
        const Fold into_partition = Fold::of(own_best, totals.best);
        const float ended_best = ends_partition ? own_best : -INFINITY;
        float result_best = best_before(ended_best, 0, best);
        const Fold into_result = Fold::of(result_best, ended_best);
        best = __shfl_sync(WHOLE_WARP, result_best, 31);
        partition_best = __shfl_sync(WHOLE_WARP, ends_partition ? -INFINITY : own_best, 31);
        // No branch is needed: a partition's first fold drops what came before, and only its last gives the result a share.
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            if (i % 8 == 0 && i >= count) break;
            parts[i].weight = __shfl_sync(WHOLE_WARP, totals.weight, i);
            partition.add(parts[i], into_partition, i);
            result.add(partition, into_result, i);
        }
    }
    const float reciprocal = reciprocal_of(best, result.weight, sink);
    Element* out = attention.out + (u64)line.row * attention.out_stride + head * head_dim;
    auto store_pair = [&](u32 dimension, float low, float high) {
        if (4 * lane < SLICE && dimension < head_dim) *(u32*)(out + dimension) = narrow_pair(normalized(low, reciprocal), normalized(high, reciprocal));
    };
    UNROLL for (u32 slice = 0; slice < SLICES; slice++) {
        const u32 dimension = slice * SLICE + lane / 4 * 16 + Block::pair();
        store_pair(dimension, result.fours[slice].x, result.fours[slice].y);
        store_pair(dimension + 8, result.fours[slice].z, result.fours[slice].w);
    }
}
