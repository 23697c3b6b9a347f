// Gives each row the x of the position before it. A sequence keeps its latest in a ring, by position, which the block of
// a segment's first row reads and then fills. The grid is (enough for QUADS, rows).

INLINE void previous(const Arguments& a) {
    const int quad = blockIdx.x * THREADS + threadIdx.x;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (quad >= QUADS) return;

    const Segment segment = segment_of(a, blockIdx.y);
    const int own = blockIdx.y - segment.first_row;
    float4* ring = (float4*)__cvta_global_to_generic(__ldcg(a.states + segment.sequence) + a.state_offset) + quad;
    const auto input = [&](int n) { return __ldcg(a.x + size_t(segment.first_row + n) * QUADS + quad); };
    const auto in_ring = [&](int n) { return ring + (segment.position + n) % RECENT_ROWS * QUADS; };
    a.y[size_t(blockIdx.y) * QUADS + quad] = own ? input(own - 1) : segment.position ? __ldcg(in_ring(-1)) : float4{};
    if (own == 0)
        for (int n = max(segment.rows - RECENT_ROWS, 0); n < segment.rows; n++) *in_ring(n) = input(n);
}
