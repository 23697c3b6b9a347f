// One row through the router. The block that ends last makes the choice, which saves a launch.

template <class M> INLINE void route_one(const Arguments& a) {
    linear_one<M>(a);
    if (threadIdx.x >= WARP) return;
    __syncwarp();
    const bool last = threadIdx.x == 0 && arrives_last(a.tickets + blockIdx.y, gridDim.x);
    if (__shfl_sync(ALL_LANES, int(last), 0)) __syncwarp(), choose(a, a.y[0], blockIdx.y);
}
