// One row through the router. The block that ends last makes the choice, which saves a launch.

template <class M> INLINE void route_one(const Arguments& a) {
    const float* later = HAS_FACTORS ? a.expert_factors : BY_SIGMOID ? a.choice_bias : nullptr;
    if (later && blockIdx.x == 0 && threadIdx.x < LANE_LOGITS) prefetch_line(later + threadIdx.x * WARP);
    linear_one<M>(a);
    if (threadIdx.x >= WARP) return;
    __syncwarp();
    const bool last = threadIdx.x == 0 && arrives_last(a.tickets + blockIdx.y, gridDim.x);
    if (__shfl_sync(ALL_LANES, int(last), 0)) __syncwarp(), choose(a, a.y[0], blockIdx.y);
}
