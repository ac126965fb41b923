// The gated product for many rows. It combines gates and ups in registers, where a library would write both out in f32.
//
// A block takes 128 rows of x, with 128 gates and their ups. Blocks run in pairs that have the same weights and other
// rows: one loads the gates for both, and the other the ups. Each output is the same chain of steps as in product.cu.
#if HOPPER

constexpr u32 SIDE = 128;
// A stage holds 64 columns as three boxes: rows of x, gates and ups.
constexpr u32 BOX_BYTES = 2 * 64 * SIDE;
constexpr u32 MULTIPLYING_WARPS = 8;

struct GatedTiles {
    u32 rows, inner, width, stride, band;
    Gating gating;

    static DEVICE u32 side() { return blockIdx.x % 2; }
    static DEVICE u32 memory(const Ring& ring) { return swizzled_memory() + ring.stage * 3 * BOX_BYTES; }

    // Calls `visit(first_row, first_column)` for this block's tiles. A band of rows stays in L2 while all weights pass.
    template <class Visit> DEVICE void each(Visit visit) const {
        const u32 down = (rows + 2 * SIDE - 1) / (2 * SIDE), across = (stride + SIDE - 1) / SIDE;
        ROLLED for (u32 tile = blockIdx.x / 2; tile < down * across; tile += gridDim.x / 2) {
            const u32 top = tile / (band * across) * band, height = min(band, down - top), own = tile - top * across;
            visit((2 * (top + own % height) + side()) * SIDE, own / height * SIDE);
        }
    }

    DEVICE void load(Ring ring, const TensorMap& weights, const TensorMap& x) const {
        each([&](u32 first_row, u32 first_column) {
            ROLLED for (u32 panel = 0; panel < inner / 64; panel++, ring.advance()) {
                ring.await_free();
                ring.fill_with(3 * BOX_BYTES);
                asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                             " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                             ::"r"(memory(ring) + (1 + side()) * BOX_BYTES), "l"(&weights), "r"(0), "r"(side() * stride + first_column),
                               "r"(panel), "r"(ring.full()), "h"((u16)0b11) : "memory");
                asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                             ::"r"(memory(ring)), "l"(&x), "r"(0), "r"(first_row), "r"(panel), "r"(ring.full()) : "memory");
            }
        });
    }

    // Both blocks write into a stage, so both must hear that this warp has read it.
    static DEVICE void release_to_pair(const Ring& ring) {
        if (threadIdx.x % 32 < 2) {
            asm volatile("{ .reg .u32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }"
                         ::"r"(ring.free()), "r"(threadIdx.x % 32) : "memory");
        }
    }

    // sums (64 x 256) += the team's rows (64 x 64) times the gates and ups (64 x 256).
    static DEVICE void start_multiplying(float (&sums)[128], const Ring& ring, u32 team) {
        // The upper bits of an address name the block in its pair, and have no place in a descriptor.
        const u32 stage = memory(ring) & 0x3ffff;
        fence_products();
        UNROLL for (u32 k = 0; k < 4; k++) {
            asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." PTX_FORMAT "." PTX_FORMAT
                         " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
                         " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
                         " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
                         " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63,"
                         " %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79,"
                         " %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95,"
                         " %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111,"
                         " %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127},"
                         " %128, %129, 1, 1, 1, 0, 0;"
                         : THIRTY_TWO(sums, 0), THIRTY_TWO(sums, 32), THIRTY_TWO(sums, 64), THIRTY_TWO(sums, 96)
                         : "l"(descriptor(stage + team * BOX_BYTES / 2, 32 * k)), "l"(descriptor(stage, BOX_BYTES + 32 * k)));
        }
        commit_products();
    }

    // A lane has two columns in every eight. Neighbours trade them, so that each stores four that adjoin.
    template <class Gated>
    DEVICE void store(const float (&sums)[128], Gated gated, u32 first_row, u32 first_column, Element* out) const {
        const u32 lane = threadIdx.x % 32;
        const bool odd = lane % 2;
        UNROLL for (u32 i = 0; i < 16; i++) {
            const float* gates = sums + i / 2 * 8 + i % 2 * 2;
            const float2 left = {gated(gates[0], gates[64]), gated(gates[1], gates[65])};
            const float2 right = {gated(gates[4], gates[68]), gated(gates[5], gates[69])};
            const float a = __shfl_xor_sync(WHOLE_WARP, odd ? left.x : right.x, 1);
            const float b = __shfl_xor_sync(WHOLE_WARP, odd ? left.y : right.y, 1);
            const float4 four = odd ? float4{a, b, right.x, right.y} : float4{left.x, left.y, a, b};
            const u32 row = first_row + threadIdx.x / 32 * 16 + i % 2 * 8 + lane / 4;
            const u32 column = first_column + i / 2 * 16 + odd * 8 + (lane & 2) * 2;
            if (row < rows && column < width) store_four(out + (u64)row * stride + column, zero_past(four, column, width));
        }
    }

    DEVICE void multiply(Ring ring, u32 team, Element* out) const {
        each([&](u32 first_row, u32 first_column) {
            float sums[128] = {};
            pin(sums);
            Ring previous = ring;
            ROLLED for (u32 panel = 0; panel < inner / 64; panel++, previous = ring, ring.advance()) {
                ring.await_full();
                start_multiplying(sums, ring, team);
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (panel > 0) release_to_pair(previous);
            }
            await_products<0>(sums);
            release_to_pair(previous);
            with_gating(gating, [&](auto gated) { store(sums, gated, first_row, first_column, out); });
        });
    }
};

DEVICE void meet_pair() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

KERNEL __cluster_dims__(2, 1, 1) __launch_bounds__(32 * MULTIPLYING_WARPS + 32, 1) gated_product(
        const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x, Element* out, u32 rows, u32 inner,
        u32 width, u32 stride, u32 band, u32 stages, const Gating gating) {
    __shared__ u64 barriers[2 * MAX_STAGES];
    const GatedTiles tiles = {rows, inner, width, stride, band, gating};
    const Ring ring = {shared_address(barriers), stages};
    const u32 team = from_first_lane(threadIdx.x / 128);
    ring.prepare(1, 2 * MULTIPLYING_WARPS);
    meet_pair();
    take_turn();
    if (team < 2) tiles.multiply(ring, team, out);
    else if (threadIdx.x % 32 == 0) tiles.load(ring, weights, x);
    // A block's barriers must outlast the other's last signal to them.
    __syncwarp();
    meet_pair();
}

#endif
