// The product for few rows, where reading the weights is all that counts.
//
// Every output is one chain of tensor-core steps over the inner dimension, first to last, as in a large product without
// split-K. Four warps multiply 8 * TILES rows of x with one or two BOXES of up to 64 rows of weights, 16 rows a warp.
// Past the end of a shorter box they multiply whatever lies there, and drop those sums.

constexpr u32 MULTIPLIERS = 128;

// Mirrors `Product` in streamed.rs.
struct Product {
    const Element* x;
    const Element* weights;
    const float* bias;
    void* out;
    u32 rows, inner, outputs, width;
    // The rows in a box of weights, and in the box of x.
    u32 box_rows, x_rows;
    u32 stages, stage_bytes;
    // Under GATE the first box holds gates and the second their ups.
    Epilogue epilogue;
    Gating gating;

    DEVICE u32 stride() const { return epilogue == GATE ? outputs / 2 : outputs; }
};

// A stage holds a chunk of PANELS panels: the boxes of weights and then that of x.
template <u32 TILES, u32 BOXES> struct Stages {
    static constexpr u32 PANELS = BOXES == 1 ? 4 : 1;
    typedef float Sums[BOXES][4 * TILES];

    const Product& p;
    u32 memory;

    DEVICE u32 weights_at(u32 stage, u32 box, u32 panel) const {
        return memory + stage * p.stage_bytes + (box * PANELS + panel) * p.box_rows * ROW_BYTES;
    }
    DEVICE u32 x_at(u32 stage, u32 panel) const { return weights_at(stage, BOXES, 0) + panel * p.x_rows * ROW_BYTES; }
    DEVICE u32 chunks() const { return (p.inner + 64 * PANELS - 1) / (64 * PANELS); }
    DEVICE u32 first_row() const { return blockIdx.y * 8 * TILES; }
    DEVICE u32 first_weight(u32 box) const {
        return p.epilogue == GATE ? blockIdx.x * p.box_rows + box * p.stride() : (blockIdx.x * BOXES + box) * p.box_rows;
    }

#if HOPPER
    DEVICE void load_weights(Ring ring, const TensorMap& map, Flag& has_turn) const {
        const u32 bytes = BOXES * PANELS * p.box_rows * ROW_BYTES;
        Pace pace = {has_turn};
        ROLLED for (u32 chunk = 0; chunk < chunks(); chunk++, ring.advance()) {
            pace.await(chunk * (bytes / 1024));
            ring.await_free();
            ring.fill_with(bytes);
            UNROLL for (u32 box = 0; box < BOXES; box++) {
                copy_box(weights_at(ring.stage, box, 0), map, first_weight(box), chunk * PANELS, ring, EVICT_FIRST);
            }
        }
    }

    DEVICE void load_x(const Ring& ring, const TensorMap& map, Flag& has_turn) const {
        auto place = [&](u32 stage) { return x_at(stage, 0); };
        load_rows<PANELS>(ring, map, first_row(), p.x_rows, 0, chunks(), has_turn, place, [] { await_earlier_kernels(); });
    }

    DEVICE void sum(Sums& sums, Ring ring) const {
        UNROLL for (u32 box = 0; box < BOXES; box++) pin(sums[box]);
        Ring previous = ring;
        ROLLED for (u32 chunk = 0; chunk < chunks(); chunk++, previous = ring, ring.advance()) {
            ring.await_full();
            fence_products();
            UNROLL for (u32 k = 0; k < 4 * PANELS; k++) {
                UNROLL for (u32 box = 0; box < BOXES; box++) {
                    start_product(sums[box], descriptor(weights_at(ring.stage, box, k / 4), k % 4 * 32),
                                  descriptor(x_at(ring.stage, k / 4), k % 4 * 32));
                }
            }
            asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
            if (chunk > 0) previous.release();
        }
        UNROLL for (u32 box = 0; box < BOXES; box++) await_products<0>(sums[box]);
    }
#else
    DEVICE void load(Ring ring) const {
        ROLLED for (u32 chunk = 0; chunk < chunks(); chunk++, ring.advance()) {
            ring.await_free();
            UNROLL for (u32 box = 0; box < BOXES; box++) {
                copy_box<PANELS>(weights_at(ring.stage, box, 0), p.box_rows, p.weights, p.outputs, p.inner, first_weight(box), chunk);
            }
            copy_box<PANELS>(x_at(ring.stage, 0), p.x_rows, p.x, p.rows, p.inner, first_row(), chunk);
            ring.fill_when_copied();
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
    }

    DEVICE void sum(Sums& sums, Ring ring) const {
        const u32 lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16;
        ROLLED for (u32 chunk = 0; chunk < chunks(); chunk++, ring.advance()) {
            ring.await_full();
            UNROLL for (u32 k = 0; k < 4 * PANELS && first < p.box_rows; k += 2) {
                u32 weights[BOXES][2][4], x[TILES][4];
                UNROLL for (u32 i = 0; i < 2 * BOXES; i++) {
                    const u32 piece = (k + i % 2) % 4 * 2 + lane / 16;
                    load_matrices(weights[i / 2][i % 2], weights_at(ring.stage, i / 2, k / 4) + swizzled(first + lane % 16, piece));
                }
                UNROLL for (u32 t = 0; t < TILES; t++) {
                    load_matrices(x[t], x_at(ring.stage, k / 4) + swizzled(8 * t + lane % 8, k % 4 * 2 + lane / 8));
                    UNROLL for (u32 i = 0; i < 2 * BOXES; i++) {
                        multiply_add(sums[i / 2] + 4 * t, weights[i / 2][i % 2], x[t][i % 2 * 2], x[t][i % 2 * 2 + 1]);
                    }
                }
            }
            ring.release();
        }
    }
#endif

    // Calls `visit(box, i, column, index)` for each of this thread's sums that has a place in the output.
    template <class Visit> DEVICE void each_output(Visit visit) const {
        UNROLL for (u32 box = 0; box < BOXES; box++) {
            UNROLL for (u32 i = 0; i < 4 * TILES; i++) {
                const u32 row = first_row() + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
                const u32 weight = threadIdx.x / 32 * 16 + i / 2 % 2 * 8 + threadIdx.x % 32 / 4, column = first_weight(box) + weight;
                if (row < p.rows && weight < p.box_rows && column < p.width) visit(box, i, column, (u64)row * p.stride() + column);
            }
        }
    }

    DEVICE void multiply(const Ring& ring) const {
        Sums biases = {}, residuals = {}, sums = {};
        if (p.bias) each_output([&](u32 box, u32 i, u32 column, u64) { biases[box][i] = p.bias[column]; });
        await_earlier_kernels();
        if (p.epilogue == ADD) each_output([&](u32 box, u32 i, u32, u64 index) { residuals[box][i] = ((float*)p.out)[index]; });
        sum(sums, ring);
        if (BOXES == 2 && p.epilogue == GATE) {
            return with_gating(p.gating, [&](auto gated) {
                each_output([&](u32 box, u32 i, u32, u64 index) {
                    if (box == 0) ((Element*)p.out)[index] = narrow(gated(sums[0][i], sums[BOXES - 1][i]));
                });
            });
        }
        each_output([&](u32 box, u32 i, u32, u64 index) {
            float result = sums[box][i];
            if (p.epilogue == ADD) result += residuals[box][i];
            if (p.bias) result += biases[box][i];
            ((float*)p.out)[index] = result;
        });
    }
};

template <u32 TILES, u32 BOXES> DEVICE void product(const Product& p, const TensorMap& weights, const TensorMap& x) {
    __shared__ u64 barriers[2 * MAX_STAGES];
    admit_next_kernel();
    const Stages<TILES, BOXES> stages = {p, swizzled_memory()};
    const Ring ring = {shared_address(barriers), p.stages};
#if HOPPER
    __shared__ Flag has_turn;
    if (threadIdx.x == 0) has_turn = {};
    ring.prepare(2, MULTIPLIERS);
    const u32 warp = from_first_lane(threadIdx.x / 32);
    if (warp < MULTIPLIERS / 32) {
        stages.multiply(ring);
    } else if (is_elected()) {
        if (warp == MULTIPLIERS / 32) stages.load_weights(ring, weights, has_turn);
        else stages.load_x(ring, x, has_turn);
    }
#else
    ring.prepare(LOADERS, MULTIPLIERS);
    if (threadIdx.x < MULTIPLIERS) stages.multiply(ring);
    else stages.load(ring);
#endif
}

#define PRODUCT(TILES, BOXES)                                                                                     \
    KERNEL __launch_bounds__(MULTIPLIERS + LOADERS) product_##TILES##_##BOXES(                                    \
            const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x, const Product p) {    \
        product<TILES, BOXES>(p, weights, x);                                                                     \
    }

PRODUCT(1, 1)
PRODUCT(1, 2)
PRODUCT(2, 1)
PRODUCT(2, 2)
PRODUCT(4, 1)
PRODUCT(4, 2)
