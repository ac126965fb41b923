// Hopper's matrix instructions for 96 to 192 rows of x, with weights in registers. See `start_product` in warp_group.cu.
#if HOPPER

#define SIXTEEN(x, i) EIGHT(x, i), EIGHT(x, i + 8)
#define SUMS_48 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
                "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_64 SUMS_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_80 SUMS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define SUMS_96 SUMS_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"

DEVICE void start_product(float (&sums)[48], const u32 (&a)[4], u64 b) {
    asm volatile(PTX_WGMMA(96) "{" SUMS_48 "}, {%48, %49, %50, %51}, %52, 1, 1, 1, 0;"
                 : THIRTY_TWO(sums, 0), SIXTEEN(sums, 32) : FOUR_WORDS(a), "l"(b));
}

DEVICE void start_product(float (&sums)[64], const u32 (&a)[4], u64 b) {
    asm volatile(PTX_WGMMA(128) "{" SUMS_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
                 : THIRTY_TWO(sums, 0), THIRTY_TWO(sums, 32) : FOUR_WORDS(a), "l"(b));
}

DEVICE void start_product(float (&sums)[80], const u32 (&a)[4], u64 b) {
    asm volatile(PTX_WGMMA(160) "{" SUMS_80 "}, {%80, %81, %82, %83}, %84, 1, 1, 1, 0;"
                 : THIRTY_TWO(sums, 0), THIRTY_TWO(sums, 32), SIXTEEN(sums, 64) : FOUR_WORDS(a), "l"(b));
}

DEVICE void start_product(float (&sums)[96], const u32 (&a)[4], u64 b) {
    asm volatile(PTX_WGMMA(192) "{" SUMS_96 "}, {%96, %97, %98, %99}, %100, 1, 1, 1, 0;"
                 : THIRTY_TWO(sums, 0), THIRTY_TWO(sums, 32), THIRTY_TWO(sums, 64) : FOUR_WORDS(a), "l"(b));
}

#endif
