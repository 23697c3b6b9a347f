// Lets the rendered block decoders run on the host. The test writes decoders.h, and appends an EXPORT per type.
#include <cmath>
#include <cstring>

#define INLINE inline
#define CODE_BOOK const
using int8 = signed char;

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

static unsigned pack(int a, int b, int c, int d) { return (a & 255u) | (b & 255u) << 8 | (c & 255u) << 16 | unsigned(d) << 24; }

#include "decoders.h"

template <class Type> float weight(const unsigned* w, int i) {
    if constexpr (!Type::QUANTISED) {
        return Type::weight(w, i);
    } else {
        const int at = Type::place(i), group = i / Type::GROUP_WEIGHTS;
        const int code = int8(Type::four_codes(w, at / 4) >> at % 4 * 8);
        float value = Type::scale(w) * Type::group_scale(w, group) * (code - Type::BIAS);
        if constexpr (Type::HAS_MINIMUM) value -= Type::minimum(w) * Type::group_minimum(w, group);
        return value;
    }
}

template <class Type> void decode(const unsigned char* blocks, int count, float* weights) {
    for (int block = 0; block < count; block++, blocks += Type::BYTES) {
        unsigned w[(Type::BYTES + 3) / 4] = {};
        for (int i = 0; i < Type::BYTES; i++) w[i / 4] |= unsigned(blocks[(i + Type::LEAD_BYTES) % Type::BYTES]) << i % 4 * 8;
        for (int i = 0; i < Type::WEIGHTS; i++) *weights++ = weight<Type>(w, i);
    }
}

#define EXPORT(Type) \
    extern "C" void decode_##Type(const unsigned char* blocks, int count, float* weights) { decode<Type>(blocks, count, weights); }
