// Follows the rendered block decoders, and lets the host call them. The test appends an EXPORT for each type.

template <class Type> float weight(const unsigned* w, int i) {
    if constexpr (!Type::QUANTISED) {
        return Type::weight(w, i);
    } else {
        const int at = i / 32 * 32 + Type::place(i % 32), group = at / Type::GROUP_WEIGHTS;
        const int code = int8(Type::four_codes(w, at / 4) >> at % 4 * 8);
        if (Type::BIAS && code < 0) return __builtin_nanf("");
        if (Type::IN_ORDER && at != i) return __builtin_nanf("");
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
    extern "C" [[gnu::visibility("default")]] void decode_##Type(const unsigned char* blocks, int count, float* weights) { decode<Type>(blocks, count, weights); }
