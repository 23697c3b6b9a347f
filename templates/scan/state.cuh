// What Mamba2's kernels share. A *recent row* has a token's channels, which are its values, keys and queries, and then
// each head's step. PARTS threads share a row of a head's state, and each has every PARTS-th quad of it.

constexpr int WIDTH = HEADS * HEAD_DIM, CHANNELS = WIDTH + 2 * GROUPS * STATE_DIM, STEP_STRIDE = ceil_div(HEADS, WARP) * WARP;
constexpr int PART_QUADS = STATE_DIM / 4 / PARTS;

struct State {
    float4 heads[HEADS][PART_QUADS][PARTS * HEAD_DIM];
    float recent[RECENT_ROWS][ROW_FLOATS];  // a ring, by position
    int taken_in[HEADS];                    // the tokens that each head's state holds
};

INLINE State& state_of(const Arguments& a, int sequence) { return *(State*)__cvta_global_to_generic(__ldcg(a.states + sequence) + a.state_offset); }

// That place of a recent row, for a row of this step.
INLINE const float* new_input(const Arguments& a, size_t row, int place) {
    return place < CHANNELS ? a.mixed + row * CHANNELS + place : a.step + row * STEP_STRIDE + (place - CHANNELS);
}
