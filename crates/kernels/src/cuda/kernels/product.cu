// The product for few rows, where reading the weights is all that counts.
//
// Every output is one chain of `mma` steps over the inner dimension, first to last, as in a large product without
// split-K. The last LOADERS threads of a block stream weights and rows into a ring; each other warp multiplies two
// groups of 8 rows of weights with all of the block's rows of x. The ring takes in weights before x is ready.

enum Epilogue : u32 { STORE, ADD, GATE };

constexpr u32 GROUP_BYTES = 1024;

// How Hopper's copy engine finds a box of a matrix.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

// Mirrors `Product` in streamed.rs.
struct Product {
    const Element* x;
    const Element* weights;
    const float* bias;
    void* out;
    u32 rows, inner, outputs, width;
    // The groups of weights in a block. Under GATE the first half are gates and the second half their ups.
    u32 groups;
    u32 stages;
    Epilogue epilogue;

    DEVICE u32 warps() const { return (groups + 1) / 2; }
    DEVICE u32 stride() const { return epilogue == GATE ? outputs / 2 : outputs; }
    DEVICE u32 first_weight(u32 group) const {
        if (epilogue != GATE) return 8 * (blockIdx.x * groups + group);
        return 8 * (blockIdx.x * warps() + group) + (group < warps() ? 0 : stride() - 8 * warps());
    }
};

// A stage holds a chunk of columns as boxes: one of weights, or of gates and of ups, and then one of x. A box is a run
// of PANELS panels of 64 columns, and a panel a run of groups of 8 rows. The box of x has TILES groups.
template <u32 TILES, u32 PANELS> struct Stages {
    const Product& p;
    u32 memory;

    DEVICE u32 bytes() const { return (p.groups + TILES) * PANELS * GROUP_BYTES; }
    DEVICE u32 box_groups() const { return p.epilogue == GATE ? p.warps() : p.groups; }
    DEVICE u32 weights_at(u32 stage, u32 group, u32 panel) const {
        return memory + stage * bytes() + (group + (panel + (group < box_groups() ? 0 : PANELS - 1)) * box_groups()) * GROUP_BYTES;
    }
    DEVICE u32 x_at(u32 stage, u32 tile, u32 panel) const {
        return memory + stage * bytes() + (PANELS * p.groups + panel * TILES + tile) * GROUP_BYTES;
    }
    DEVICE u32 chunks() const { return (p.inner + 64 * PANELS - 1) / (64 * PANELS); }
    DEVICE u32 first_row() const { return blockIdx.y * 8 * TILES; }

#if HOPPER
    static DEVICE void copy(u32 to, const TensorMap& map, u32 row, u32 chunk, const Ring& ring) {
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3, %4}], [%5];"
                     ::"r"(to), "l"(&map), "r"(0), "r"(row), "r"(chunk * PANELS), "r"(ring.full()) : "memory");
    }

    DEVICE void copy_weights(const TensorMap& map, u32 chunk, const Ring& ring) const {
        ring.fill_with(bytes());
        copy(weights_at(ring.stage, 0, 0), map, p.first_weight(0), chunk, ring);
        if (p.epilogue == GATE) copy(weights_at(ring.stage, p.warps(), 0), map, p.first_weight(p.warps()), chunk, ring);
    }

    DEVICE void copy_rows(const TensorMap& map, u32 chunk, const Ring& ring) const {
        copy(x_at(ring.stage, 0, 0), map, first_row(), chunk, ring);
    }
#else
    // Copies a chunk of 8 rows. What lies outside the matrix becomes zeros.
    DEVICE void copy(u32 to, u32 panel_groups, const Element* matrix, u32 rows, u32 first, u32 chunk) const {
        UNROLL for (u32 i = 0; i < 64 * PANELS; i += LOADERS) {
            const u32 piece = i + threadIdx.x - (blockDim.x - LOADERS);
            const u32 row = piece / (8 * PANELS), panel = piece / 8 % PANELS, column = 64 * (chunk * PANELS + panel) + piece % 8 * 8;
            const bool present = first + row < rows && column < p.inner;
            const Element* from = matrix + (present ? (u64)(first + row) * p.inner + column : 0);
            if (row < 8) copy_async(to + panel * panel_groups * GROUP_BYTES + swizzled(row, piece % 8), from, present);
        }
    }

    DEVICE void copy_weights(const TensorMap&, u32 chunk, const Ring& ring) const {
        ROLLED for (u32 group = 0; group < p.groups; group++) {
            copy(weights_at(ring.stage, group, 0), box_groups(), p.weights, p.outputs, p.first_weight(group), chunk);
        }
    }

    DEVICE void copy_rows(const TensorMap&, u32 chunk, const Ring& ring) const {
        UNROLL for (u32 t = 0; t < TILES; t++) copy(x_at(ring.stage, t, 0), TILES, p.x, p.rows, first_row() + 8 * t, chunk);
        ring.fill_when_copied();
    }
#endif

    // Where a row's piece of 16 bytes lies in its group.
    static DEVICE u32 swizzled(u32 row, u32 piece) { return 128 * row + 16 * (piece ^ row); }

    DEVICE void load(Ring ring, const TensorMap& weights, const TensorMap& x) const {
        const u32 early = min(chunks(), p.stages);
        Ring filling = ring;
        ROLLED for (u32 chunk = 0; chunk < early; chunk++, filling.advance()) copy_weights(weights, chunk, filling);
        await_earlier_kernels();
        ROLLED for (u32 chunk = 0; chunk < chunks(); chunk++, ring.advance()) {
            if (chunk >= early) {
                ring.await_free();
                copy_weights(weights, chunk, ring);
            }
            copy_rows(x, chunk, ring);
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
    }

    DEVICE void multiply(Ring ring) const {
        const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        // With an odd number of groups, the last warp has one.
        const u32 groups[2] = {warp, warp + p.warps() < p.groups ? warp + p.warps() : warp};
        const u32 loaded_group = lane & 8 ? groups[1] : groups[0];

        // Sum `i` of tile `t` belongs to this row and column of the output.
        auto row_of = [&](u32 t, u32 i) { return first_row() + 8 * t + lane % 4 * 2 + i % 2; };
        auto column_of = [&](u32 i) { return p.first_weight(groups[i / 2]) + lane / 4; };
        auto index_of = [&](u32 t, u32 i) { return (u64)row_of(t, i) * p.stride() + column_of(i); };
        auto wanted = [&](u32 t, u32 i) { return row_of(t, i) < p.rows && column_of(i) < p.width && (i < 2 || groups[1] != warp); };
        float biases[2] = {}, residuals[TILES][4] = {}, sums[TILES][4] = {};
        UNROLL for (u32 i = 0; i < 4; i += 2) {
            if (p.bias && column_of(i) < p.width) biases[i / 2] = p.bias[column_of(i)];
        }
        await_earlier_kernels();
        UNROLL for (u32 i = 0; i < 4 * TILES; i++) {
            if (p.epilogue == ADD && wanted(i / 4, i % 4)) residuals[i / 4][i % 4] = ((float*)p.out)[index_of(i / 4, i % 4)];
        }

        ROLLED for (u32 chunk = 0; chunk < chunks(); chunk++, ring.advance()) {
            ring.await_full();
            // The steps depend on each other, so their operands are all loaded first.
            u32 weights[4 * PANELS][4], x[2 * PANELS][TILES][4];
            UNROLL for (u32 k = 0; k < 4 * PANELS; k++) {
                load_matrices(weights[k], weights_at(ring.stage, loaded_group, k / 4) + swizzled(lane % 8, k % 4 * 2 + lane / 16));
                UNROLL for (u32 t = 0; k % 2 == 0 && t < TILES; t++) {
                    load_matrices(x[k / 2][t], x_at(ring.stage, t, k / 4) + swizzled(lane % 8, k % 4 * 2 + lane / 8));
                }
            }
            UNROLL for (u32 k = 0; k < 4 * PANELS; k++) {
                UNROLL for (u32 t = 0; t < TILES; t++) multiply_add(sums[t], weights[k], x[k / 2][t][k % 2 * 2], x[k / 2][t][k % 2 * 2 + 1]);
            }
            ring.release();
        }

        UNROLL for (u32 t = 0; t < TILES; t++) {
            UNROLL for (u32 i = 0; i < 4; i++) {
                if (!wanted(t, i)) continue;
                float sum = sums[t][i];
                if (p.epilogue != GATE) {
                    if (p.epilogue == ADD) sum += residuals[t][i];
                    if (p.bias) sum += biases[i / 2];
                    ((float*)p.out)[index_of(t, i)] = sum;
                } else if (i < 2) {
                    ((Element*)p.out)[index_of(t, i)] = narrow(gated(sum, sums[t][i % 2 + 2]));
                }
            }
        }
    }
};

template <u32 TILES, u32 PANELS> DEVICE void product(const Product& p, const TensorMap& weights, const TensorMap& x) {
    __shared__ u64 barriers[2 * MAX_STAGES];
    admit_next_kernel();
    const Stages<TILES, PANELS> stages = {p, swizzled_memory()};
    const Ring ring = {shared_address(barriers), p.stages};
    ring.prepare(HOPPER ? 1 : LOADERS, p.warps());
    if (threadIdx.x < 32 * p.warps()) stages.multiply(ring);
    else if (!HOPPER || threadIdx.x % 32 == 0) stages.load(ring, weights, x);
}

#define PRODUCT(TILES, PANELS)                                                                                    \
    KERNEL __launch_bounds__(256 + LOADERS, 1) product_##TILES##_##PANELS(                                           \
            const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x, const Product p) {    \
        product<TILES, PANELS>(p, weights, x);                                                                    \
    }

PRODUCT(1, 1)
PRODUCT(2, 1)
PRODUCT(4, 1)
PRODUCT(1, 2)
PRODUCT(2, 2)
PRODUCT(4, 2)
PRODUCT(1, 4)
PRODUCT(2, 4)
