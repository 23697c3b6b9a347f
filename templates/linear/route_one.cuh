// One row through the router, and any small matrices beside it. The router's block that ends last makes the choice, which saves a launch.

template <class Router, class... Others> INLINE void route_one(const Arguments& a) {
    constexpr int ROUTER_BLOCKS = Router::ROWS / BLOCK_ROWS<Router>;
    const float* later = HAS_FACTORS ? a.expert_factors : BY_SIGMOID ? a.choice_bias : nullptr;
    if (later && blockIdx.x == 0 && threadIdx.x < LANE_LOGITS) prefetch_line(later + threadIdx.x * WARP);
    linear_one<Router, Others...>(a);
    if (threadIdx.x >= WARP || blockIdx.x >= ROUTER_BLOCKS) return;
    __syncwarp();
    const bool last = threadIdx.x == 0 && arrives_last(a.tickets + blockIdx.y, ROUTER_BLOCKS);
    if (__shfl_sync(ALL_LANES, int(last), 0)) __syncwarp(), choose(a, a.y[0], blockIdx.y);
}
