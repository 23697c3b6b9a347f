// What the kernels need besides decoding.cuh.

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define KERNEL_WITH_REGISTERS(count) extern "C" __global__ void __maxnreg__(count)

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__device__ constexpr int larger(int a, int b) { return a > b ? a : b; }

INLINE float not_a_number() { return float_from_bits(0x7fc00000u); }

INLINE unsigned short half_bits(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE unsigned short bfloat_bits(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE unsigned pack_bfloats(float low, float high) {
#if ARCH >= 80
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return bfloat_bits(low) | unsigned(bfloat_bits(high)) << 16;
#endif
}

// From sm_90 a kernel starts while the one before it runs, and waits here before it reads that one's
// results. Read-only loads would be unsafe across the wait, so what a kernel writes is never read with one.
INLINE void wait_for_previous_kernel() {
#if ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void let_next_kernel_start() {
#if ARCH >= 90
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Loads WIDTH bytes of weights. They are read once, so they pass L1 by; and `volatile` keeps the compiler
// from moving a load down to its first use, behind the work that is meant to hide it.
template <int WIDTH, int OFFSET> INLINE void load_weights(unsigned* w, const char* base) {
    if constexpr (WIDTH == 16)
        asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4 + %5];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(base), "n"(OFFSET));
    if constexpr (WIDTH == 8)
        asm volatile("ld.global.cg.v2.u32 {%0, %1}, [%2 + %3];" : "=r"(w[0]), "=r"(w[1]) : "l"(base), "n"(OFFSET));
    if constexpr (WIDTH == 4) asm volatile("ld.global.cg.u32 %0, [%1 + %2];" : "=r"(w[0]) : "l"(base), "n"(OFFSET));
    if constexpr (WIDTH == 2) asm volatile("ld.global.cg.u16 %0, [%1 + %2];" : "=r"(w[0]) : "l"(base), "n"(OFFSET));
    if constexpr (WIDTH == 1) asm volatile("ld.global.cg.u8 %0, [%1 + %2];" : "=r"(w[0]) : "l"(base), "n"(OFFSET));
}

// Reductions over runs of LANES neighbouring lanes. The whole warp must call them.
template <int LANES> INLINE unsigned lanes_max(unsigned value) {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

template <int LANES> INLINE int lanes_sum(int value) {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

#if ARCH >= 80
template <> INLINE unsigned lanes_max<WARP>(unsigned value) { return __reduce_max_sync(ALL_LANES, value); }
template <> INLINE int lanes_sum<WARP>(int value) { return __reduce_add_sync(ALL_LANES, value); }
#endif
