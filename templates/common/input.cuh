// Activations in the form that a weight type is multiplied with, in parts of 32.

constexpr int PART = 32;

template <class Type, bool = Type::QUANTISED> struct alignas(16) Input {
    float values[PART];
};

template <class Type> struct alignas(16) Input<Type, true> {
    int codes[PART / 4];  // int8, in the order of Type::four_codes
    float scale;
    int sums[3];  // of each group's codes: times -BIAS, or as float bits times `scale` where there is a minimum
};

// Writes one part, of which each of PART / N neighbouring lanes has N values. The whole warp must call it.
template <class Type, int N> INLINE void write_input(Input<Type>* part, const float (&values)[N], bool wanted) {
    const int first = threadIdx.x * N % PART;
    if constexpr (!Type::QUANTISED) {
#pragma unroll
        for (int i = 0; i < N; i++)
            if (wanted) part->values[first + i] = values[i];
    } else {
        // As integers, magnitudes keep their order and NaN is the largest, so it reaches the output.
        unsigned magnitude = 0;
#pragma unroll
        for (int i = 0; i < N; i++) magnitude = max(magnitude, __float_as_uint(values[i]) & 0x7fffffffu);
        const float peak = float_from_bits(lanes_max<PART / N>(magnitude));
        const float inverse = peak > 1e-30f ? 127 / peak : 0, scale = peak * (1.0f / 127);

        int codes[N], sum = 0;
#pragma unroll
        for (int i = 0; i < N; i++) sum += codes[i] = __float2int_rn(values[i] * inverse);
        if constexpr (Type::BIAS || Type::HAS_MINIMUM) sum = lanes_sum<Type::GROUP_WEIGHTS / N>(sum);
        if (!wanted) return;

        if constexpr (N == 4 && Type::IN_ORDER) {
            part->codes[first / 4] = pack(codes[0], codes[1], codes[2], codes[3]);
        } else {
#pragma unroll
            for (int i = 0; i < N; i++) ((int8*)part->codes)[Type::place(first + i)] = codes[i];
        }
        if (first == 0) part->scale = scale;
        if (first % Type::GROUP_WEIGHTS == 0)
            part->sums[first / Type::GROUP_WEIGHTS] = Type::HAS_MINIMUM ? __float_as_int(scale * sum) : -Type::BIAS * sum;
    }
}

// Adds one block of weights times its activations to a total, a part at a time.
template <class Type> struct BlockSum {
    float products, minimums;

    INLINE void begin(float total) { products = Type::QUANTISED ? 0 : total, minimums = 0; }

    INLINE void add(const unsigned* w, int p, const Input<Type>& part) {
        if constexpr (!Type::QUANTISED) {
#pragma unroll
            for (int i = 0; i < PART; i++) products = fmaf(Type::weight(w, p * PART + i), part.values[i], products);
        } else {
            constexpr int GROUPS = PART / Type::GROUP_WEIGHTS, GROUP_WORDS = Type::GROUP_WEIGHTS / 4;
            int scaled = 0;
#pragma unroll
            for (int g = 0; g < GROUPS; g++) {
                const int group = p * GROUPS + g;
                int sum = Type::BIAS ? part.sums[g] : 0;
#pragma unroll
                for (int j = 0; j < GROUP_WORDS; j++)
                    sum = __dp4a(int(Type::four_codes(w, group * GROUP_WORDS + j)), part.codes[g * GROUP_WORDS + j], sum);
                scaled += Type::group_scale(w, group) * sum;
                if constexpr (Type::HAS_MINIMUM)
                    minimums = fmaf(Type::group_minimum(w, group), __int_as_float(part.sums[g]), minimums);
            }
            products = fmaf(part.scale, scaled, products);
        }
    }

    INLINE float end(float total, const unsigned* w) const {
        if constexpr (!Type::QUANTISED) {
            return products;
        } else {
            if constexpr (Type::HAS_MINIMUM) total = fmaf(-Type::minimum(w), minimums, total);
            return fmaf(Type::scale(w), products, total);
        }
    }
};

template <class Type> INLINE float add_block(float total, const unsigned* w, const Input<Type>* input) {
    BlockSum<Type> sum;
    sum.begin(total);
#pragma unroll
    for (int p = 0; p < Type::WEIGHTS / PART; p++) sum.add(w, p, Input<Type>(input[p]));
    return sum.end(total, w);
}
