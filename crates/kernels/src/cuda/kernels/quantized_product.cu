// The product of quantized weights for few rows. Each output is the same chain of steps as in product.cu, over the
// values that `expand` writes, so it has the bits of any other product on that matrix.
//
// Each multiplying warp widens one tile in registers, and multiplies it with 8 * TILES rows of x. Warps come in teams of
// four. Those past the block's last tile repeat it, and drop their sums.

// Steps are widened and started in batches of this many, so that widening overlaps with the batch before.
constexpr u32 BATCH = 4;

// A long matrix with few tiles is multiplied in two halves of its columns, the second being added to the output of the first.
// On Hopper they are the two blocks of a cluster, and elsewhere two launches.

// The segments of a matrix are launched one after another, but only the first waits for the kernel before it. It passes
// its turn on through a counter, from which each block of the next segment takes one. Mirrors `Turn` in quant/turns.rs.
struct Turn {
    // Either may be null.
    u32 *awaited, *passed;
    u32 next_blocks;
};

// Mirrors `Product` in quant/product.rs. `bias` and `out` are those of the whole matrix.
struct Product {
    const Element* x;
    const float* bias;
    void* out;
    u32 rows, stride;
    // The tiles of a block, and the rows in its box of x.
    u32 block_tiles, x_rows;
    u32 stages, stage_bytes;
    Epilogue epilogue;
    Gating gating;
    // The spans in the first half, which may be all, and which half the grid's first layer takes.
    u32 first_spans, half;
    Turn turn;
};

// A stage holds a box of x, and then for each tile a span of two chunks. Zeros fill a short last span.
template <u32 TILES> struct Stages {
    static constexpr u32 PANELS = 2 * CHUNK_COLUMNS / 64, SPAN_BYTES = 2 * CHUNK_BYTES;
    typedef float Sums[4 * TILES];

    const Weights& w;
    const Product& p;
    u32 memory;

    DEVICE u32 x_at(u32 stage, u32 panel) const { return memory + stage * p.stage_bytes + panel * p.x_rows * ROW_BYTES; }
    DEVICE u32 span_at(u32 stage, u32 tile) const { return x_at(stage, PANELS) + tile * SPAN_BYTES; }
    DEVICE bool is_second_half() const { return p.half + blockIdx.z > 0; }
    DEVICE bool ends_the_sum() const { return is_second_half() || p.first_spans == w.chunks() / 2; }
    // Spans are counted from this one.
    DEVICE u32 first_span() const { return is_second_half() ? p.first_spans : 0; }
    DEVICE u32 spans() const { return is_second_half() ? w.chunks() / 2 - p.first_spans : p.first_spans; }
    // Blocks of the same tiles are neighbours, so that they find them in L2.
    DEVICE u32 first_row() const { return blockIdx.x * 8 * TILES; }
    DEVICE u32 first_tile() const { return blockIdx.y * p.block_tiles; }
    DEVICE u32 tiles() const { return min(p.block_tiles, w.tile_count - first_tile()); }

#if HOPPER
    // A stage's spans are one box. A copy for each would be too many for a warp that competes with those that multiply.
    DEVICE void load_weights(Ring ring, const TensorMap& map, Flag& has_turn) const {
        const u32 bytes = p.block_tiles * SPAN_BYTES;
        Pace pace = {has_turn};
        const u64 policy = gridDim.x == 1 ? EVICT_FIRST : EVICT_NORMALLY;
        ROLLED for (u32 span = 0; span < spans(); span++, ring.advance()) {
            pace.await(span * bytes / 1024);
            ring.await_free();
            ring.fill_with(bytes);
            copy_box(span_at(ring.stage, 0), map, PANELS * (first_span() + span), first_tile(), ring, policy);
        }
    }

    DEVICE void await_turn() const {
        const Turn& turn = p.turn;
        if (turn.awaited) {
            u32 count;
            do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(turn.awaited) : "memory");
            while (count == 0);
            atomicSub(turn.awaited, 1);
            asm volatile("fence.proxy.async.global;" ::: "memory");
        } else {
            await_earlier_kernels();
        }
    }

    DEVICE void pass_turn() const {
        if (!p.turn.passed || blockIdx.x + blockIdx.y + blockIdx.z > 0) return;
        asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(p.turn.passed), "r"(p.turn.next_blocks) : "memory");
    }

    DEVICE void load_x(const Ring& ring, const TensorMap& map, Flag& has_turn) const {
        auto place = [&](u32 stage) { return x_at(stage, 0); };
        load_rows<PANELS>(ring, map, first_row(), p.x_rows, first_span(), spans(), has_turn, place, [&] { await_turn(), pass_turn(); });
        // The next kernel waits only for the last segment, which must therefore not end before the others.
        await_earlier_kernels();
    }

    // Starts the steps of a stage's first or second chunk. On return, those of the chunk before are done.
    DEVICE void add_chunk(Sums& sums, const Share& share, u32 stage, u32 chunk) const {
        u32 weights[STEPS][4];
        UNROLL for (u32 first = 0; first < STEPS; first += BATCH) {
            UNROLL for (u32 step = first; step < first + BATCH; step++) share.widen(step, weights[step]);
            // Keeps the compiler from widening past the fence.
            UNROLL for (u32 i = 4 * first; i < 4 * (first + BATCH); i++) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
            fence_products();
            UNROLL for (u32 step = first; step < first + BATCH; step++) {
                // The upper bits of an address name the block in its cluster, and have no place in a descriptor.
                const u32 x = x_at(stage, 2 * chunk + step / 4) & 0x3ffff;
                start_product(sums, weights[step], descriptor(x, step % 4 * 32));
            }
            asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
        }
    }
#else
    DEVICE u32 bytes_in(u32 span) const { return min(SPAN_BYTES, w.tile_bytes() - (first_span() + span) * SPAN_BYTES); }
    DEVICE const char* weights_at(u32 tile, u32 span) const { return w.at(first_tile() + tile, 2 * (first_span() + span)); }

    DEVICE void load(Ring ring) const {
        ROLLED for (u32 span = 0; span < spans(); span++, ring.advance()) {
            ring.await_free();
            for (u32 at = threadIdx.x % LOADERS * 16; at < tiles() * SPAN_BYTES; at += LOADERS * 16) {
                const char* from = weights_at(at / SPAN_BYTES, span) + at % SPAN_BYTES;
                copy_async(span_at(ring.stage, 0) + at, from, at % SPAN_BYTES < bytes_in(span));
            }
            copy_box<PANELS>(x_at(ring.stage, 0), p.x_rows, p.x, p.rows, w.inner, first_row(), first_span() + span);
            ring.fill_when_copied();
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
    }

    DEVICE void add_chunk(Sums& sums, const Share& share, u32 stage, u32 chunk) const {
        const u32 lane = threadIdx.x % 32;
        UNROLL for (u32 step = 0; step < STEPS && threadIdx.x / 32 < tiles(); step += 2) {
            u32 weights[2][4], x[4];
            UNROLL for (u32 i = 0; i < 2; i++) share.widen(step + i, weights[i]);
            UNROLL for (u32 t = 0; t < TILES; t++) {
                load_matrices(x, x_at(stage, 2 * chunk + step / 4) + swizzled(8 * t + lane % 8, step % 4 * 2 + lane / 8));
                UNROLL for (u32 i = 0; i < 2; i++) multiply_add(sums + 4 * t, weights[i], x[2 * i], x[2 * i + 1]);
            }
        }
    }
#endif

    // A chunk is read from the ring while the one before it is widened, so the ring needs two stages.
    DEVICE void sum(Sums& sums, Ring ring) const {
        const u32 tile = min(threadIdx.x / 32, tiles() - 1);
        auto read = [&](Share& share, u32 stage, u32 chunk) {
            share.load((const char*)__cvta_shared_to_generic(span_at(stage, tile) + chunk * CHUNK_BYTES), threadIdx.x % 32);
        };
        Share first, second;
        read(first, 0, 0);
#if HOPPER
        pin(sums);
#endif
        Ring previous = ring;
        // The shuffle keeps the compiler from working the count out again in each turn.
        const u32 count = from_first_lane(spans());
        ROLLED for (u32 span = 0; span < count; span++) {
            Ring next = ring;
            next.advance();
            // Asking takes a while, in which this warp has work to do.
            const bool is_ready = next.is_full() | (span + 1 == count);
            read(second, ring.stage, 1);
            add_chunk(sums, first, ring.stage, 0);
            previous.release(span > 0 && (!HOPPER || threadIdx.x % 32 == 0));
            if (!is_ready) next.await_full();
            read(first, span + 1 < count ? next.stage : ring.stage, 0);
            add_chunk(sums, second, ring.stage, 1);
            previous = ring, ring = next;
        }
#if HOPPER
        await_products<0>(sums);
#endif
    }

    // Calls `visit(i, column, index)` for each of this thread's sums that has a place in the output.
    template <class Visit> DEVICE void each_output(Visit visit) const {
        const u32 tile = threadIdx.x / 32, lane = threadIdx.x % 32;
        UNROLL for (u32 i = 0; i < 4 * TILES; i++) {
            const u32 row = first_row() + i / 4 * 8 + lane % 4 * 2 + i % 2, output = w.output(first_tile() + tile, i / 2 % 2, lane / 4);
            if (tile < tiles() && row < p.rows && output < w.outputs) visit(i, w.first + output, (u64)row * p.stride + w.first + output);
        }
    }

    // Every thread of both blocks comes here once.
    static DEVICE void meet_other_half() {
#if HOPPER
        asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
#endif
    }

    DEVICE void multiply(const Ring& ring) const {
        float biases[2] = {};
        Sums residuals = {}, sums = {};
        const bool adds = p.epilogue == ADD || is_second_half(), has_bias = p.bias && ends_the_sum();
        auto read_residuals = [&] { each_output([&](u32 i, u32, u64 index) { residuals[i] = __ldcg((float*)p.out + index); }); };
        if (has_bias) each_output([&](u32 i, u32 column, u64) { biases[i / 2 % 2] = p.bias[column]; });
        // A stage is full only with its rows of x, so the block has its turn.
        ring.await_full();
        if (adds && blockIdx.z == 0) read_residuals();
        sum(sums, ring);
        if (blockIdx.z == 1) meet_other_half(), read_residuals();
        if (p.epilogue == GATE) {
            return with_gating(p.gating, [&](auto gated) {
                each_output([&](u32 i, u32, u64 index) {
                    if (i / 2 % 2 == 0) ((Element*)p.out)[index] = narrow(gated(sums[i], sums[i | 2]));
                });
            });
        }
        each_output([&](u32 i, u32, u64 index) {
            float result = sums[i];
            if (adds) result += residuals[i];
            if (has_bias) result += biases[i / 2 % 2];
            ((float*)p.out)[index] = result;
        });
        if (gridDim.z == 2 && blockIdx.z == 0) meet_other_half();
    }
};

template <u32 TILES> DEVICE void product(const Weights& w, const Product& p, const TensorMap& weights, const TensorMap& x) {
    __shared__ u64 barriers[2 * MAX_STAGES];
    admit_next_kernel();
    const Stages<TILES> stages = {w, p, swizzled_memory()};
    // The shuffle keeps the compiler from working the address out again, slowly, at each use.
    const Ring ring = {from_first_lane(shared_address(barriers)), p.stages};
    const u32 multipliers = blockDim.x - LOADERS;
#if HOPPER
    __shared__ Flag has_turn;
    if (threadIdx.x == 0) has_turn = {};
    ring.prepare(2, multipliers / 32);
    const u32 warp = from_first_lane(threadIdx.x / 32);
    if (warp < multipliers / 32) {
        stages.multiply(ring);
    } else {
        if (is_elected()) {
            if (warp == multipliers / 32) stages.load_weights(ring, weights, has_turn);
            else stages.load_x(ring, x, has_turn);
        }
        __syncwarp();
        if (gridDim.z == 2) stages.meet_other_half();
    }
#else
    ring.prepare(LOADERS, multipliers);
    if (threadIdx.x < multipliers) stages.multiply(ring);
    else stages.load(ring);
#endif
}

#define PRODUCT(TILES, WARPS)                                                                \
    KERNEL __launch_bounds__(32 * WARPS + LOADERS, 1) product_##TILES(                       \
            const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x,  \
            const Weights w, const Product p) {                                              \
        product<TILES>(w, p, weights, x);                                                    \
    }

PRODUCT(1, MAX_BLOCK_TILES)
PRODUCT(2, MAX_BLOCK_TILES)
PRODUCT(4, MAX_BLOCK_TILES)
#if HOPPER
PRODUCT(8, MAX_BLOCK_TILES / 2)
#endif
