// Lets the rendered block decoders run on the host. The test writes decoders.h, and appends an EXPORT per type.
#include <cmath>
#include <cstring>

#define INLINE inline
#define CODE_BOOK alignas(16) const
#define SHARED_BOOK alignas(16)

struct uint4 { unsigned x, y, z, w; };

static float float_from_bits(unsigned bits) {
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

static float half_from_bits(unsigned bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent ? std::ldexp(1024.0f + fraction, exponent - 25) : std::ldexp(float(fraction), -24);
    return bits & 0x8000 ? -size : size;
}

static unsigned permute(unsigned low, unsigned high, unsigned nibbles) {
    unsigned bytes = 0;
    for (int i = 0; i < 4; i++, nibbles >>= 4) {
        const unsigned byte = (nibbles & 4 ? high : low) >> nibbles % 4 * 8 & 255;
        bytes |= (nibbles & 8 ? byte / 128 * 255 : byte) << 8 * i;
    }
    return bytes;
}

static unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
    return sum;
}

static unsigned __dp2a_lo(unsigned a, unsigned b, unsigned sum) { return sum + (a & 0xffff) * (b & 255) + (a >> 16) * (b >> 8 & 255); }
static unsigned in_register(unsigned constant) { return constant; }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }

#include "decoding.cuh"
#include "decoders.h"

template <class Type> float weight(const unsigned* w, int i) {
    if constexpr (!Type::QUANTISED) {
        return Type::weight(w, i);
    } else {
        const int at = i / 32 * 32 + Type::place(i % 32), group = at / Type::GROUP_WEIGHTS;
        const int code = int8(Type::four_codes(w, at / 4) >> at % 4 * 8);
        if (Type::BIAS && code < 0) return NAN;
        if (Type::IN_ORDER && at != i) return NAN;
        float value = Type::scale(w) * Type::group_scale(w, group) * (code - Type::BIAS);
        if constexpr (Type::HAS_MINIMUM) value -= Type::minimum(w) * Type::group_minimum(w, group);
        return value;
    }
}

template <class Type> void decode(const unsigned char* blocks, int count, float* weights) {
    for (int thread = 0; thread < 96; thread++) Type::load_books(thread, 96);
    for (int block = 0; block < count; block++, blocks += Type::BYTES) {
        unsigned w[(Type::BYTES + 3) / 4] = {};
        for (int i = 0; i < Type::BYTES; i++) w[i / 4] |= unsigned(blocks[(i + Type::LEAD_BYTES) % Type::BYTES]) << i % 4 * 8;
        for (int i = 0; i < Type::WEIGHTS; i++) *weights++ = weight<Type>(w, i);
    }
}

#define EXPORT(Type) \
    extern "C" void decode_##Type(const unsigned char* blocks, int count, float* weights) { decode<Type>(blocks, count, weights); }
