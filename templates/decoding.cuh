// What the block decoders need. NVRTC has no headers, so conversions are a line of PTX each.

#define INLINE __device__ __forceinline__
#define CODE_BOOK __device__ const
using int8 = signed char;

INLINE float float_from_bits(unsigned bits) { return __uint_as_float(bits); }

INLINE float half_from_bits(unsigned bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

INLINE unsigned pack(int a, int b, int c, int d) {
    return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}
