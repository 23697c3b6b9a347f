// Accepts each sequence's drafts as far as they are the tokens that were chosen, and turns the batch record into that of
// the next draft: one row for each sequence, with the token after the last accepted row, and with that row of x. After a
// draft there is one row already, so the same kernel leads on to the next. One block, which is told the segments as rows.

INLINE void accept(const Arguments& a) {
    static_assert(THREADS >= MOST_SEQUENCES * WARP);
    __shared__ int last_rows[MOST_SEQUENCES];
    __shared__ Row next[MOST_SEQUENCES];
    const int t = threadIdx.x, sequences = a.rows;
    wait_for_previous_kernel();
    let_next_kernel_start();

    if (const int n = t / WARP; n < sequences) {
        const Segment segment = load_segment(a.batch->segments + n);
        if (const Accepted accepted = accepted_of(a.batch, segment); t % WARP == 0) {
            next[n] = {max(accepted.token, 0), segment.position + accepted.rows, segment.sequence};
            last_rows[n] = segment.first_row + accepted.rows - 1;
        }
    }
    __syncthreads();
    if (t < sequences) a.batch->rows[t] = next[t], a.batch->segments[t] = {t, 1, next[t].sequence, next[t].position}, a.batch->outputs[t] = t;
#pragma unroll 4
    for (int at = t; at < sequences * QUADS; at += THREADS) a.y[at] = __ldcg(a.x + last_rows[at / QUADS] * QUADS + at % QUADS);
}
