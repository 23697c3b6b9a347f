// Takes lines through tiles whose keys serve as values too. With two STAGES, the next tile arrives meanwhile.

// start(copy, target, first) asks for a tile, and mask(first) hides what the lines cannot see of it.
template <class Start, class Mask> INLINE void take_latents(Lines& lines, const uint4* queries, uint4* tiles, int first, int stride, int end, Start start, Mask mask) {
    TileCopy copy;
    const auto next_in = [&](int stage) {
        if (first + stride < end) start(copy, tiles + stage * KEYS * HEAD_CHUNKS, first + stride);
        commit_copies();
    };
    start(copy, tiles, first), commit_copies();
#pragma unroll 1
    for (int stage = 0; first < end; first += stride, stage = STAGES - 1 - stage) {
        uint4* tile = tiles + stage * KEYS * HEAD_CHUNKS;
        await_copies<0>(), copy.finish(tile);
        __syncthreads();
        if (STAGES == 2) next_in(1 - stage);
        lines.score(queries, tile), mask(first);
        lines.weigh(), lines.add_values(tile);
        if (STAGES == 1) __syncthreads(), next_in(0);
    }
}
