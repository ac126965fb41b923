// Stands before every other file. NVRTC has no toolkit headers, so number formats and instructions are inline PTX.
// Kernels are compiled without contraction: a fused multiply-add happens only where `fmaf` is written.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

constexpr u32 NONE = 0xffffffff;
constexpr u32 WHOLE_WARP = 0xffffffff;

// `Element` is the format of matrices, operands and KV.
#if defined(FORMAT_F32)
typedef float Element;
DEVICE Element narrow(float x) { return x; }
DEVICE float widen(Element x) { return x; }
DEVICE void store_four(Element* to, float4 x) { *(float4*)to = x; }
#else
typedef u16 Element;
#if defined(FORMAT_BF16)
#define PTX_FORMAT "bf16"
DEVICE float widen(Element x) { return __uint_as_float((u32)x << 16); }
#else
#define PTX_FORMAT "f16"
DEVICE float widen(Element x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
}
#endif
DEVICE u32 narrow_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn." PTX_FORMAT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
DEVICE Element narrow(float x) { return (Element)narrow_pair(x, 0.0f); }
DEVICE void store_four(Element* to, float4 x) { *(uint2*)to = {narrow_pair(x.x, x.y), narrow_pair(x.z, x.w)}; }

// Adding this pair changes nothing, not even the sign of a zero.
constexpr u32 NEGATIVE_ZEROS = 0x80008000;

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn." PTX_FORMAT "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}
#endif

// On Hopper, a kernel starts while earlier ones still run. Until `await_earlier_kernels` it may write nothing, and
// read only what this step does not write. At least one of its blocks must wait, or the next kernel would overtake them all.
DEVICE void admit_next_kernel() {
#if HOPPER
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_earlier_kernels() {
#if HOPPER
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void take_turn() {
    admit_next_kernel();
    await_earlier_kernels();
}

#if HOPPER
// Policies for L2. Weights are read once, and should not push out what the small kernels need.
constexpr u64 EVICT_NORMALLY = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000;
#endif

// Indices are checked on the device because a replayed graph passes no check on the host.
DEVICE u32 checked(u32 index, u32 count) {
    if (index >= count) __trap();
    return index;
}

DEVICE float4 zero_past(float4 x, u32 column, u32 width) {
    return {column < width ? x.x : 0, column + 1 < width ? x.y : 0, column + 2 < width ? x.z : 0, column + 3 < width ? x.w : 0};
}

DEVICE float warp_sum(float x) {
    UNROLL for (u32 distance = 16; distance; distance /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, distance);
    return x;
}

DEVICE float gelu(float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); }

// x * sigmoid(z)
DEVICE float times_sigmoid(float x, float z) {
#if defined(FORMAT_F32)
    return x / (1.0f + expf(-z));
#else
    // These approximations err by far less than the rounding to 16 bits that follows.
    return __fdividef(x, 1.0f + __expf(-z));
#endif
}

// Mirrors `KernelGating` in gating.rs.
struct Gating {
    enum Kind : u32 { SILU, GELU, GELU_TANH, CLAMPED_SWIGLU, RELU } kind;
    float alpha, limit;
};

DEVICE float gated(float gate, float up, const Gating& gating) {
    if (gating.kind == Gating::SILU) return times_sigmoid(gate, gate) * up;
    if (gating.kind == Gating::GELU) return gelu(gate) * up;
    if (gating.kind == Gating::GELU_TANH) return times_sigmoid(gate, gate * fmaf(0.07135481627f, gate * gate, 1.5957691216f)) * up;
    // Unlike `fminf` and `fmaxf`, these comparisons keep a NaN.
    if (gating.kind == Gating::RELU) return (gate < 0.0f ? 0.0f : gate) * up;
    gate = gate > gating.limit ? gating.limit : gate;
    up = up > gating.limit ? gating.limit : up < -gating.limit ? -gating.limit : up;
    return times_sigmoid(gate, gating.alpha * gate) * (up + 1.0f);
}

// Calls `use` with a function of a gate and its up whose kind is fixed, so that an unrolled loop has no branches.
template <class Use> DEVICE void with_gating(const Gating& gating, Use use) {
    if (gating.kind == Gating::SILU) use([](float gate, float up) { return gated(gate, up, {Gating::SILU}); });
    else if (gating.kind == Gating::GELU) use([](float gate, float up) { return gated(gate, up, {Gating::GELU}); });
    else if (gating.kind == Gating::GELU_TANH) use([](float gate, float up) { return gated(gate, up, {Gating::GELU_TANH}); });
    else if (gating.kind == Gating::RELU) use([](float gate, float up) { return gated(gate, up, {Gating::RELU}); });
    else use([&](float gate, float up) { return gated(gate, up, {Gating::CLAMPED_SWIGLU, gating.alpha, gating.limit}); });
}

DEVICE u32 from_first_lane(u32 x) { return __shfl_sync(WHOLE_WARP, x, 0); }
