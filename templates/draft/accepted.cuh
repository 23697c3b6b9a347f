// A segment's drafts stand as far as each is the token that was chosen after the row before it.

struct Accepted {
    int rows, token;  // and what was chosen after the last of them
};

// A whole warp calls it, once the tokens are chosen. Every row of the step is an output.
INLINE Accepted accepted_of(const Batch* batch, const Segment& segment) {
    const int lane = threadIdx.x % WARP, row = segment.first_row + lane;
    const int chosen = lane < segment.rows ? __ldcg(batch->chosen + row) : 0;
    const int draft = lane + 1 < segment.rows ? __ldcg(&batch->rows[row + 1].token) : 0;
    const int rows = __ffs(__ballot_sync(ALL_LANES, lane + 1 >= segment.rows || chosen != draft));
    return {rows, __shfl_sync(ALL_LANES, chosen, rows - 1)};
}
