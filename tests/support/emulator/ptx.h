// The host's twin of templates/common/ptx.cuh: the same names in the same order, with what the PTX ISA says they do.
#pragma once
#include "cuda.h"

#define INLINE inline
// As templates, the kernels of a module cost nothing until one is asked for.
#define KERNEL(threads) template <int = 0> void
#define KERNEL_WITH_REGISTERS(count) template <int = 0> void
#define CODE_BOOK alignas(16) const
#define SHARED_BOOK alignas(16) __shared__

// Numbers

BUILT_IN float float_from_bits(unsigned bits) { return same_bits<float>(bits); }
BUILT_IN float half_from_bits(unsigned bits) { return same_bits<_Float16>((unsigned short)bits); }
BUILT_IN unsigned short half_bits(float value) { return same_bits<unsigned short>(_Float16(value)); }
BUILT_IN unsigned round_to_halves(float low, float high) { return half_bits(low) | unsigned(half_bits(high)) << 16; }

inline unsigned nearest_bfloat(float value) {
    const unsigned bits = same_bits<unsigned>(value), kept = bits >> 16, rest = bits & 0xffff;
    return value != value ? 0x7fff : kept + (rest > 0x8000 || (rest == 0x8000 && kept % 2));
}

BUILT_IN unsigned round_to_bfloats(float low, float high) { return nearest_bfloat(low) | nearest_bfloat(high) << 16; }

BUILT_IN unsigned subtract_halves(unsigned a, unsigned b) {
    return round_to_halves(half_from_bits(a) - half_from_bits(b), half_from_bits(a >> 16) - half_from_bits(b >> 16));
}

BUILT_IN unsigned multiply_halves(unsigned a, unsigned b) {
    return round_to_halves(half_from_bits(a) * half_from_bits(b), half_from_bits(a >> 16) * half_from_bits(b >> 16));
}

inline float e4m3_value(unsigned byte) {
    const int exponent = byte >> 3 & 15, fraction = byte & 7;
    const float size = (byte & 127) == 127 ? __builtin_nanf("") : (exponent ? (8 + fraction) << (exponent - 1) : fraction) * 0x1p-9f;
    return byte & 128 ? -size : size;
}

BUILT_IN unsigned halves_from_e4m3(unsigned short two_bytes) { return round_to_halves(e4m3_value(two_bytes & 255), e4m3_value(two_bytes >> 8)); }

BUILT_IN float fast_exp2(float value) { return value < -126 ? 0 : exp2f(value); }
using machine::permute;
BUILT_IN unsigned in_register(unsigned constant) { return constant; }

// Order and time

BUILT_IN void wait_for_previous_kernel() {
    if (ARCH >= 90) machine::wait_for_previous_kernel();
}

BUILT_IN void let_next_kernel_start() {
    if (ARCH >= 90) machine::let_next_kernel_start();
}

template <int THREADS> BUILT_IN void synchronise_apart() {
    if (THREADS != blockDim.x) machine::refuse("a barrier counts more or fewer threads than the block has");
    __syncthreads();
}

BUILT_IN bool arrives_last(unsigned* counter, unsigned count) { return atomicInc(counter, count - 1) == count - 1; }
using machine::now_ns;

// Memory

BUILT_IN uint4* dynamic_shared() { return (uint4*)machine::dynamic_shared(); }
BUILT_IN unsigned shared_address(const void* pointer) { return (const char*)pointer - machine::dynamic_shared(); }

template <int WIDTH, int OFFSET> BUILT_IN void load_weights(unsigned* w, const char* base) {
    const char* from = base + OFFSET;
    if constexpr (WIDTH == 16) {
        const machine::Words words = *(const machine::Words*)from;
        w[0] = words[0], w[1] = words[1], w[2] = words[2], w[3] = words[3];
    }
    if constexpr (WIDTH == 8) {
        const unsigned long long words = *(const unsigned long long*)from;
        w[0] = words, w[1] = words >> 32;
    }
    if constexpr (WIDTH == 4) w[0] = *(const unsigned*)from;
    if constexpr (WIDTH == 2) w[0] = *(const unsigned short*)from;
    if constexpr (WIDTH == 1) w[0] = *(const unsigned char*)from;
}

BUILT_IN uint4 load_once(const char* from) { return same_bits<uint4>(*(const machine::Words*)from); }
BUILT_IN void prefetch_line(const void*) {}

BUILT_IN void copy_chunk(uint4* target, const void* source) {
    if (ARCH >= 80) machine::start_copy(target, source);
    else *target = *(const uint4*)source;
}

using machine::commit_copies;
template <int LEFT> BUILT_IN void await_copies() { machine::await_copies(LEFT); }

// Tensor cores

BUILT_IN void ldmatrix_x2(unsigned (&words)[2], const uint4* row) {
    const machine::Words got = machine::ldmatrix(row, 2, false);
    words[0] = got[0], words[1] = got[1];
}

template <class T> BUILT_IN machine::Words words_of(const T* four) {
    return machine::Words{same_bits<unsigned>(four[0]), same_bits<unsigned>(four[1]), same_bits<unsigned>(four[2]), same_bits<unsigned>(four[3])};
}

template <class T> BUILT_IN void set_words(T* four, machine::Words words) {
    four[0] = same_bits<T>(words[0]), four[1] = same_bits<T>(words[1]), four[2] = same_bits<T>(words[2]), four[3] = same_bits<T>(words[3]);
}

BUILT_IN void ldmatrix_x4(unsigned (&words)[4], const uint4* row) { set_words(words, machine::ldmatrix(row, 4, false)); }
BUILT_IN void ldmatrix_x4_trans(unsigned (&words)[4], const uint4* row) { set_words(words, machine::ldmatrix(row, 4, true)); }

BUILT_IN void mma_m8n8k16_s8(int& d0, int& d1, unsigned a, unsigned b) {
    const machine::Words d = machine::mma(machine::M8N8K16_S8, machine::Words{a}, machine::Words{b}, machine::Words{unsigned(d0), unsigned(d1)});
    d0 = d[0], d1 = d[1];
}

#define MMA(name, Sum, shape, A, B)                                                             \
    BUILT_IN void name(Sum (&d)[4], const unsigned* a, const unsigned* b) {                     \
        using machine::Words;                                                                   \
        set_words(d, machine::mma(machine::shape, A == 4 ? words_of(a) : Words{a[0], a[1]}, Words{b[0], B == 2 ? b[1] : 0}, words_of(d))); \
    }
MMA(mma_m16n8k16_s8, int, M16N8K16_S8, 2, 1)
MMA(mma_m16n8k32_s8, int, M16N8K32_S8, 4, 2)
MMA(mma_m16n8k8_f16, float, M16N8K8_F16, 2, 1)
MMA(mma_m16n8k16_f16, float, M16N8K16_F16, 4, 2)
MMA(mma_m16n8k16_bf16, float, M16N8K16_BF16, 4, 2)
#undef MMA

// Each warp of the four has its rows and sums as mma.m16n8k16 has them. The descriptor gives the first column's
// address and the step from eight columns to the next eight. A column has 128 bytes, and the only swizzle here is
// that of 128 bytes: bits 7 to 9 of an address flip bits 4 to 6. The product is made at once, not in the background.
template <int TILE, int PIECE> inline void wgmma_bf16(float (*d)[2][4], const unsigned (&a)[4], size_t columns) {
    if (columns >> 62 != 1 || blockDim.x % 128) machine::refuse("wgmma needs whole warpgroups and the swizzle of 128 bytes");
    const unsigned start = (columns & 0x3fff) << 4, step = (columns >> 32 & 0x3fff) << 4, lane = threadIdx.x % 32;
    const auto word = [](unsigned at) { return *(const unsigned*)(machine::dynamic_shared() + (at ^ (at >> 7 & 7) << 4)); };
    for (int n = 0; n < PIECE / 8; n++) {
        const unsigned at = start + n * step + lane / 4 * 128 + lane % 4 * 4, b[2] = {word(at), word(at + 16)};
        mma_m16n8k16_bf16(d[n][TILE], a, b);
    }
}

BUILT_IN void wgmma_fence() {}
BUILT_IN void wgmma_commit() {}
BUILT_IN void wgmma_wait() {}
BUILT_IN void wgmma_result(float&) {}
BUILT_IN void fence_for_warpgroups() {}
