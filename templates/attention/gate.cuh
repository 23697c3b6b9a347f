// What multiplies attention's result. A row has GATES numbers for that: none, one for each head, or one for each of its own.

constexpr bool HAS_HEAD_GATES = GATES == HEADS, HAS_NUMBER_GATES = GATES > HEADS;

INLINE float share_of(float gate) { return SOFTPLUS_GATE ? softplus(gate) : sigmoid(gate); }
INLINE float head_gate(const Arguments& a, size_t row, int head) { return __ldcg(a.gate + row * (ceil_div(HEADS, WARP) * WARP) + head); }
