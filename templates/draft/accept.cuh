// Accepts each sequence's drafts as far as they are the tokens that were chosen, and turns the batch record into that of
// the next draft: one row for each sequence, with the token after the last accepted row, and with that row of x. After a
// draft there is one row already, so the same kernel leads on to the next. One block, which is told the segments as rows.

INLINE void accept(const Arguments& a) {
    __shared__ int chosen[MOST_SEQUENCES], last_rows[MOST_SEQUENCES];
    const int t = threadIdx.x, sequences = a.rows;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (t < MOST_SEQUENCES) chosen[t] = __ldcv(a.chosen + t);
    __syncthreads();

    Row next = {};
    if (t < sequences) {
        const Segment* segment = a.batch->segments + t;
        const int first = __ldcg(&segment->first_row), end = first + __ldcg(&segment->rows);
        int last = first;
        while (last + 1 < end && chosen[last] == __ldcg(&a.batch->rows[last + 1].token)) last++;
        next = {max(chosen[last], 0), __ldcg(&segment->position) + last - first + 1, __ldcg(&segment->sequence)};
        last_rows[t] = last;
    }
    __syncthreads();
    if (t < sequences) a.batch->rows[t] = next, a.batch->segments[t] = {t, 1, next.sequence, next.position}, a.batch->outputs[t] = t;
#pragma unroll 4
    for (int at = t; at < sequences * QUADS; at += THREADS) a.y[at] = __ldcg(a.x + last_rows[at / QUADS] * QUADS + at % QUADS);
}
