// The router's choice: the TOP_K largest logits, the largest first, and their softmax. Of equals, the lower id comes first.

constexpr int LANE_LOGITS = ceil_div(EXPERTS, WARP), LANE_CHOICES = ceil_div(TOP_K, WARP);

// A whole warp calls it. A logit that is taken gets the key 0.
INLINE void choose(const Arguments& a, const float* all_logits, size_t row) {
    const float* logits = all_logits + row * LANE_LOGITS * WARP;
    int* ids = a.ids + row * LANE_CHOICES * WARP;
    float* weights = a.routing + row * LANE_CHOICES * WARP;
    const int lane = threadIdx.x % WARP;
    unsigned keys[LANE_LOGITS];
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++) keys[i] = i * WARP + lane < EXPERTS ? key_of(__ldcg(logits + i * WARP + lane)) : 0;

    float peak = 0, total = 0, terms[LANE_CHOICES] = {};
#pragma unroll 2
    for (int k = 0; k < TOP_K; k++) {
        unsigned own = keys[0], own_id = lane;
#pragma unroll
        for (int i = 1; i < LANE_LOGITS; i++)
            if (keys[i] > own) own = keys[i], own_id = i * WARP + lane;
        const unsigned best = lanes_max<WARP>(own), id = ~lanes_max<WARP>(own == best ? ~own_id : 0);
#pragma unroll
        for (int i = 0; i < LANE_LOGITS; i++) keys[i] = i * WARP + lane == id ? 0 : keys[i];
        if (k == 0) peak = float_of(best);
        const float term = fast_exp2((float_of(best) - peak) * LOG2_E);
        total += term;
#pragma unroll
        for (int i = 0; i < LANE_CHOICES; i++) terms[i] = i * WARP + lane == k ? term : terms[i];
        if (lane == 0) ids[k] = id;
    }
    if (!NORMALISE) {
        float rest = 0;
#pragma unroll
        for (int i = 0; i < LANE_LOGITS; i++) rest += keys[i] ? fast_exp2((float_of(keys[i]) - peak) * LOG2_E) : 0;
        total += lanes_float_sum<WARP>(rest);
    }
#pragma unroll
    for (int i = 0; i < LANE_CHOICES; i++)
        if (i * WARP + lane < TOP_K) weights[i * WARP + lane] = terms[i] * __fdividef(ROUTING_SCALE, total);
}
