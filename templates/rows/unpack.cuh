// One block of a table, as floats.

template <class Type> INLINE void store_weights(const unsigned* w, float* target, float scale) {
    float4* y = (float4*)target;
#pragma unroll
    for (int part = 0; part < Type::WEIGHTS / PART; part++) {
        float weights[PART];
        dequantise_part<Type>(w, part, weights);
#pragma unroll
        for (int i = 0; i < PART; i += 4) *y++ = float4{weights[i], weights[i + 1], weights[i + 2], weights[i + 3]} * scale;
    }
}
