// Reading the batch record.

INLINE Row row_of(const Arguments& a, int row) {
    const Row* from = a.batch->rows + row;
    return {0, __ldcg(&from->position), __ldcg(&from->sequence)};
}

INLINE Segment load_segment(const Segment* from) {
    return {__ldcg(&from->first_row), __ldcg(&from->rows), __ldcg(&from->sequence), __ldcg(&from->position)};
}

INLINE Segment segment_of(const Arguments& a, int row) {
    const Segment* from = a.batch->segments;
    while (row >= __ldcg(&from->first_row) + __ldcg(&from->rows)) from++;
    return load_segment(from);
}
