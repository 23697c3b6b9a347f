// The words, types and functions that CUDA gives a kernel unasked, as its programming guide describes them.
#pragma once
#include "machine.h"

#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// One block runs at a time, and a kernel's library has no other variables. So its .bss is its shared memory.
#define __shared__ static

#define threadIdx (machine::Index{machine::thread_index(), 0, 0})
#define blockIdx (machine::block_index())
#define blockDim (machine::block_size())
#define gridDim (machine::grid_size())

#define BUILT_IN [[gnu::always_inline]] inline

#define VECTORS(name, T)                                        \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };          \
    struct name##3 { T x, y, z; };                              \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };
VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(float, float) VECTORS(short, short) VECTORS(ushort, unsigned short)
#undef VECTORS

template <class To, class From> BUILT_IN To same_bits(From value) { return __builtin_bit_cast(To, value); }

// Numbers

template <class A, class B> BUILT_IN auto min(A a, B b) { using T = decltype(a + b); return T(a) < T(b) ? T(a) : T(b); }
template <class A, class B> BUILT_IN auto max(A a, B b) { using T = decltype(a + b); return T(a) > T(b) ? T(a) : T(b); }

extern "C" {
float expf(float), exp2f(float), logf(float), log2f(float), log1pf(float), powf(float, float), sinf(float), cosf(float), tanhf(float), erff(float);
float fmaf(float, float, float), sqrtf(float), fabsf(float), rintf(float), floorf(float), ceilf(float), copysignf(float, float);
float fmaxf(float, float), fminf(float, float);
double fma(double, double, double), rint(double), floor(double), exp(double), exp2(double), log(double);
int abs(int);
}

BUILT_IN float __expf(float x) { return expf(x); }
BUILT_IN float __logf(float x) { return logf(x); }
BUILT_IN float __log2f(float x) { return log2f(x); }
BUILT_IN float __sinf(float x) { return sinf(x); }
BUILT_IN float __cosf(float x) { return cosf(x); }
BUILT_IN float rsqrtf(float x) { return 1 / sqrtf(x); }
BUILT_IN float __fdividef(float a, float b) { return a / b; }
BUILT_IN float __fadd_rn(float a, float b) { return a + b; }
BUILT_IN float __fmul_rn(float a, float b) { return a * b; }
BUILT_IN int __float2int_rn(float x) { return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x < -0x1p31f ? -0x7fffffff - 1 : int(rintf(x)); }
BUILT_IN unsigned long long __float2ull_rn(float x) { return !(x > 0) ? 0 : x >= 0x1p64f ? ~0ull : (unsigned long long)rintf(x); }

BUILT_IN float __int_as_float(int bits) { return same_bits<float>(bits); }
BUILT_IN float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
BUILT_IN int __float_as_int(float x) { return same_bits<int>(x); }
BUILT_IN unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }

BUILT_IN int __popc(unsigned bits) { return __builtin_popcount(bits); }
BUILT_IN int __ffs(int bits) { return __builtin_ffs(bits); }
BUILT_IN int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
BUILT_IN unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
BUILT_IN unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }

BUILT_IN int __dp4a(int a, int b, int sum) {
    using Byte = signed char;
    return sum + Byte(a) * Byte(b) + Byte(a >> 8) * Byte(b >> 8) + Byte(a >> 16) * Byte(b >> 16) + (a >> 24) * (b >> 24);
}

BUILT_IN unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    using Byte = unsigned char;
    return sum + Byte(a) * Byte(b) + Byte(a >> 8) * Byte(b >> 8) + Byte(a >> 16) * Byte(b >> 16) + (a >> 24) * (b >> 24);
}

BUILT_IN unsigned __dp2a_lo(unsigned a, unsigned b, unsigned sum) { return sum + (a & 0xffff) * (b & 255) + (a >> 16) * (b >> 8 & 255); }

// Memory

BUILT_IN void* __cvta_global_to_generic(size_t address) { return (void*)address; }
template <class T> BUILT_IN T __ldg(const T* from) { return *from; }
template <class T> BUILT_IN T __ldcg(const T* from) { return *from; }
template <class T> BUILT_IN T __ldcv(const T* from) { return *from; }

// The CPU's threads are real, so this is too.
[[gnu::no_sanitize("thread")]] inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
BUILT_IN void __threadfence() { __threadfence_system(); }
BUILT_IN void __threadfence_block() {}

// No other thread runs meanwhile.
#define ATOMIC(name, result)                                                                    \
    template <class T, class V> [[gnu::no_sanitize("thread")]] T name(T* address, V operand) {  \
        machine::check_atomic(address, sizeof(T));                                              \
        const T old = *address, value = operand;                                                \
        *address = result;                                                                      \
        return old;                                                                             \
    }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicAnd, old & value)
ATOMIC(atomicMax, old > value ? old : value)
ATOMIC(atomicMin, old < value ? old : value)
ATOMIC(atomicExch, value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)
#undef ATOMIC

// Blocks and warps

BUILT_IN void __syncthreads() { machine::synchronise_block(false); }
BUILT_IN int __syncthreads_count(bool vote) { return machine::synchronise_block(vote); }
BUILT_IN int __syncthreads_or(bool vote) { return machine::synchronise_block(vote) > 0; }
BUILT_IN int __syncthreads_and(bool vote) { return machine::synchronise_block(!vote) == 0; }
BUILT_IN void __syncwarp(unsigned mask = ~0u) { machine::synchronise_warp(mask); }

template <class T> BUILT_IN auto __shfl_sync(unsigned mask, T narrow, int lane, int width = 32) {
    auto value = +narrow;
    const int source = threadIdx.x % 32 / width * width + (lane & (width - 1));
    if constexpr (sizeof value == 4) {
        return same_bits<decltype(value)>(machine::shuffle(mask, same_bits<unsigned>(value), source));
    } else {
        const uint2 halves = same_bits<uint2>(value);
        return same_bits<decltype(value)>(uint2{machine::shuffle(mask, halves.x, source), machine::shuffle(mask, halves.y, source)});
    }
}

template <class T> BUILT_IN auto __shfl_xor_sync(unsigned mask, T value, int bits) { return __shfl_sync(mask, value, threadIdx.x ^ bits); }

template <class T> BUILT_IN auto __shfl_up_sync(unsigned mask, T value, unsigned step, int width = 32) {
    return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % width >= step ? step : 0), width);
}

template <class T> BUILT_IN auto __shfl_down_sync(unsigned mask, T value, unsigned step, int width = 32) {
    return __shfl_sync(mask, value, threadIdx.x + (threadIdx.x % width + step < width ? step : 0), width);
}

#define OVER_LANES(Result, name, Operand, start, step)                          \
    [[gnu::no_sanitize("thread")]] inline Result name(unsigned mask, Operand own) { \
        const unsigned* values = machine::gather(mask, own);                    \
        Result result = start;                                                  \
        for (int lane = 0; lane < 32; lane++)                                   \
            if (const Operand value = values[lane]; mask >> lane & 1) result = step; \
        return result;                                                          \
    }
OVER_LANES(unsigned, __ballot_sync, bool, 0, result | unsigned(value) << lane)
OVER_LANES(unsigned, __match_any_sync, unsigned, 0, result | unsigned(value == own) << lane)
OVER_LANES(int, __reduce_add_sync, int, 0, result + value)
OVER_LANES(unsigned, __reduce_add_sync, unsigned, 0, result + value)
OVER_LANES(unsigned, __reduce_max_sync, unsigned, 0, value > result ? value : result)
#undef OVER_LANES

BUILT_IN int __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
BUILT_IN int __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }
