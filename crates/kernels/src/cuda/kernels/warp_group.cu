// What the kernels share that use Hopper's asynchronous matrix instructions, which a team of four warps issues.
#if HOPPER

#define EIGHT(x, i) "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3]), "+f"(x[i + 4]), "+f"(x[i + 5]), "+f"(x[i + 6]), "+f"(x[i + 7])
#define THIRTY_TWO(x, i) EIGHT(x, i), EIGHT(x, i + 8), EIGHT(x, i + 16), EIGHT(x, i + 24)
#define FOUR_WORDS(x) "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])

// An operand at `offset` from `start`, in the 128-byte swizzle, with 1,024 bytes from eight rows to the next.
DEVICE u64 descriptor(u32 start, u32 offset) { return (1ull << 62 | 64ull << 32) | (start / 16 + (offset / 16 + (64 << 16))); }

#define PTX_WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." PTX_FORMAT "." PTX_FORMAT " "

// sums (64 x N) += a (64 x 16) b (16 x N). A thread has N / 2 sums, laid out as those of `multiply_add` side by side.
DEVICE void start_product(float (&sums)[4], u64 a, u64 b) {
    asm volatile(PTX_WGMMA(8) "{%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "l"(a), "l"(b));
}

DEVICE void start_product(float (&sums)[8], u64 a, u64 b) {
    asm volatile(PTX_WGMMA(16) "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, 1, 1, 1, 0, 0;"
                 : EIGHT(sums, 0) : "l"(a), "l"(b));
}

DEVICE void start_product(float (&sums)[16], u64 a, u64 b) {
    asm volatile(PTX_WGMMA(32) "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, 1, 1, 1, 0, 0;"
                 : EIGHT(sums, 0), EIGHT(sums, 8) : "l"(a), "l"(b));
}

// The same with `a` in registers, as `multiply_add` takes it. They must not change until the product is done.
DEVICE void start_product(float (&sums)[4], const u32 (&a)[4], u64 b) {
    asm volatile(PTX_WGMMA(8) "{%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, 1, 1, 1, 0;"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : FOUR_WORDS(a), "l"(b));
}

DEVICE void start_product(float (&sums)[8], const u32 (&a)[4], u64 b) {
    asm volatile(PTX_WGMMA(16) "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, 1, 1, 1, 0;"
                 : EIGHT(sums, 0) : FOUR_WORDS(a), "l"(b));
}

DEVICE void start_product(float (&sums)[16], const u32 (&a)[4], u64 b) {
    asm volatile(PTX_WGMMA(32) "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"
                 " {%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
                 : EIGHT(sums, 0), EIGHT(sums, 8) : FOUR_WORDS(a), "l"(b));
}

DEVICE void start_product(float (&sums)[32], const u32 (&a)[4], u64 b) {
    asm volatile(PTX_WGMMA(64) "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
                 " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
                 " {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                 : THIRTY_TWO(sums, 0) : FOUR_WORDS(a), "l"(b));
}

// Keeps the compiler from moving its own use of `sums` in among the asynchronous instructions.
template <u32 COUNT> DEVICE void pin(float (&sums)[COUNT]) {
    UNROLL for (u32 i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

DEVICE void fence_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the last LATER batches of products are done.
template <u32 LATER, u32 COUNT> DEVICE void await_products(float (&sums)[COUNT]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
    pin(sums);
}

#endif
