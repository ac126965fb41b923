// What the tensor-core kernels share: a ring of shared-memory stages, and warp-wide matrix instructions.

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// The block's dynamic shared memory, aligned to the 1,024 bytes after which the swizzle repeats.
DEVICE u32 swizzled_memory() {
    extern __shared__ uint4 unaligned[];
    return (shared_address(unaligned) + 1023) & ~1023;
}

#if HOPPER
// True in one lane of a warp. Unlike a test of the lane's number, it lets the compiler issue copies without a loop.
DEVICE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}
#endif

// Copies 16 bytes, or writes zeros if they are not `present`.
DEVICE void copy_async(u32 to, const void* from, bool present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// One side's place in a ring of stages. Each stage has a barrier that says it is full and one that says it is free.
struct Ring {
    u32 barriers, stages;
    u32 stage = 0, lap = 0;

    DEVICE u32 full() const { return barriers + 16 * stage; }
    DEVICE u32 free() const { return full() + 8; }

    // The whole block calls this once.
    DEVICE void prepare(u32 fillers, u32 readers) const {
        if (threadIdx.x < 2 * stages) {
            u32 arrivals = threadIdx.x % 2 ? readers : fillers;
            asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barriers + 8 * threadIdx.x), "r"(arrivals) : "memory");
#if HOPPER
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
        }
        __syncthreads();
    }

    DEVICE bool is_full() const {
        u32 passed;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(passed) : "r"(full()), "r"(lap) : "memory");
        return passed;
    }

    DEVICE void await_full() const { await(full(), lap); }
    DEVICE void await_free() const { await(free(), lap ^ 1); }

    // Counts this thread as a filler once its `copy_async`s have landed.
    DEVICE void fill_when_copied() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full()) : "memory");
    }

    // On Hopper, counts this thread as a filler once the copy engine has brought this many bytes.
    DEVICE void fill_with(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes) : "memory");
    }

    // On Hopper, counts this warp as a filler, once the matrix instructions can see what its threads have stored.
    DEVICE void fill_by_stores() const {
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(full()) : "memory");
    }

    // Each reader calls this when it has read the stage.
    DEVICE void release(bool has_read = true) const {
        asm volatile("{ .reg .pred p; .reg .b64 s; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 s, [%0]; }"
                     ::"r"(free()), "r"((u32)has_read) : "memory");
    }

    DEVICE void advance() {
        if (++stage == stages) stage = 0, lap ^= 1;
    }

    static DEVICE void await(u32 barrier, u32 parity) {
#if HOPPER
#define PTX_WAIT "try_wait"
#else
#define PTX_WAIT "test_wait"
#endif
        u32 passed;
        do {
            asm volatile("{ .reg .pred p; mbarrier." PTX_WAIT ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(passed) : "r"(barrier), "r"(parity) : "memory");
        } while (!passed);
    }
};

#if HOPPER
DEVICE void copy_bytes(u32 to, const char* from, u32 bytes, const Ring& ring, u64 policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(ring.full()), "l"(policy) : "memory");
}
#endif

// Loads four 8 x 8 matrices. Lane `l` gives the address of row `l % 8` of matrix `l / 8`.
DEVICE void load_matrices(u32 (&m)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
}

DEVICE void load_matrices_transposed(u32 (&m)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
}

#if !defined(FORMAT_F32)
// sums (16 x 8) += a (16 x 16) b (16 x 8). Lane `l` holds rows `l / 4` and `l / 4 + 8`, columns `l % 4 * 2` and the next.
DEVICE void multiply_add(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_FORMAT "." PTX_FORMAT ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif
