// What the lanes of a warp do together. The fragments' layouts are those of the PTX ISA's chapter on warp-level
// matrix instructions, in which lane l is thread l % 4 of group l / 4.
#include "launch.h"

namespace machine {
namespace {

// Each thread's operands and result. They are apart, since a lane may go on to its next instruction before another has its result.
Words a_of[MOST_THREADS], b_of[MOST_THREADS], c_of[MOST_THREADS], results[MOST_THREADS];
const char* row_of[MOST_THREADS];
unsigned gathered[MOST_THREADS / WARP][WARP];

void require_whole_warp(unsigned lanes) {
    if (~lanes) stop(Fault::OTHER, "a matrix instruction lacks some lanes of its warp");
}

struct Int8 {
    using Sum = int;
    static constexpr int PER_WORD = 4;
    static int at(unsigned word, int i) { return int8_t(word >> 8 * i); }
};

struct Half {
    using Sum = float;
    static constexpr int PER_WORD = 2;
    static float at(unsigned word, int i) { return __builtin_bit_cast(_Float16, uint16_t(word >> 16 * i)); }
};

struct Bfloat {
    using Sum = float;
    static constexpr int PER_WORD = 2;
    static float at(unsigned word, int i) { return __builtin_bit_cast(float, word >> 16 * i << 16); }
};

// D = A B + C, with A of M × K and B of K × 8. The four threads of a group share a row of A, or a column of B, a
// word each, which makes a *run* along K. A's registers go down the rows by eights and then along the runs, and B's
// along the runs. Of C and D a thread has two neighbouring columns, in its group's row and then 8 rows down.
template <class Element, int M, int K> void multiply(unsigned first, unsigned lanes) {
    using Sum = typename Element::Sum;
    typedef Sum Row __attribute__((vector_size(32)));
    constexpr int PER_WORD = Element::PER_WORD, RUN = 4 * PER_WORD, EIGHTS = M / 8;
    require_whole_warp(lanes);
    Sum a[M][K];
    Row b[K], d[M];
    for (int lane = 0; lane < WARP; lane++) {
        const int group = lane / 4, thread = lane % 4;
#pragma GCC unroll 8
        for (int i = 0; i < K / RUN * PER_WORD; i++) {
            const int run = i / PER_WORD, k = run * RUN + thread * PER_WORD + i % PER_WORD;
            for (int eight = 0; eight < EIGHTS; eight++) a[8 * eight + group][k] = Element::at(a_of[first + lane][run * EIGHTS + eight], i % PER_WORD);
            b[k][group] = Element::at(b_of[first + lane][run], i % PER_WORD);
        }
        for (int eight = 0; eight < EIGHTS; eight++) memcpy((Sum*)&d[8 * eight + group] + 2 * thread, (Sum*)&c_of[first + lane] + 2 * eight, 8);
    }
    for (int k = 0; k < K; k++)
#pragma GCC unroll 16
        for (int row = 0; row < M; row++) d[row] += a[row][k] * b[k];
    for (int lane = 0; lane < WARP; lane++)
        for (int eight = 0; eight < EIGHTS; eight++) memcpy((Sum*)&results[first + lane] + 2 * eight, (Sum*)&d[8 * eight + lane / 4] + 2 * (lane % 4), 8);
}

// Lanes 8m to 8m + 7 name the rows of matrix m, which has 8 × 8 elements of 16 bits. A group gets a row of each
// matrix, or a column if it is transposed, and a thread two neighbours of that.
template <int MATRICES, bool TRANSPOSED> void load_matrices(unsigned first, unsigned lanes) {
    require_whole_warp(lanes);
    for (int m = 0; m < MATRICES; m++) {
        uint16_t matrix[8][8];
        for (int row = 0; row < 8; row++) {
            const unsigned thread = first + 8 * m + row;
            check_shared_read(row_of[thread], thread);
            memcpy(matrix[row], row_of[thread], 16);
        }
        for (int lane = 0; lane < WARP; lane++) {
            const auto element = [&](int i) -> unsigned { return TRANSPOSED ? matrix[i][lane / 4] : matrix[lane / 4][i]; };
            results[first + lane][m] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
        }
    }
}

}  // namespace

// Of a warp's instructions only this one orders its lanes' uses of memory.
void synchronise_warp(unsigned mask) {
    NOTE_CALLER();
    meet(mask, [](unsigned first, unsigned) { warp_met_at[first / WARP] = ++barriers; });
}

unsigned shuffle(unsigned mask, unsigned value, int source_lane) {
    NOTE_CALLER();
    const unsigned thread = current->index;
    a_of[thread] = Words{value, unsigned(source_lane)};
    meet(mask, [](unsigned first, unsigned lanes) {
        for (int lane = 0; lane < WARP; lane++)
            if (const unsigned source = a_of[first + lane][1]; lanes >> lane & 1)
                results[first + lane][0] = lanes >> source & 1 ? a_of[first + source][0] : POISON * 0x01010101u;
    });
    return results[thread][0];
}

const unsigned* gather(unsigned mask, unsigned value) {
    NOTE_CALLER();
    const unsigned thread = current->index;
    a_of[thread][0] = value;
    meet(mask, [](unsigned first, unsigned lanes) {
        for (int lane = 0; lane < WARP; lane++) gathered[first / WARP][lane] = lanes >> lane & 1 ? a_of[first + lane][0] : 0;
    });
    return gathered[thread / WARP];
}

Words mma(Shape shape, Words a, Words b, Words c) {
    static constexpr void (*BY_SHAPE[])(unsigned, unsigned) = {multiply<Int8, 8, 16>, multiply<Int8, 16, 16>, multiply<Int8, 16, 32>,
                                                               multiply<Half, 16, 8>, multiply<Half, 16, 16>, multiply<Bfloat, 16, 16>};
    NOTE_CALLER();
    const unsigned thread = current->index;
    a_of[thread] = a, b_of[thread] = b, c_of[thread] = c;
    meet(~0u, BY_SHAPE[shape]);
    return results[thread];
}

Words ldmatrix(const void* row, int matrices, bool transposed) {
    static constexpr void (*BY_FORM[][2])(unsigned, unsigned) = {
        {load_matrices<1, false>, load_matrices<1, true>}, {load_matrices<2, false>, load_matrices<2, true>}, {load_matrices<4, false>, load_matrices<4, true>}};
    NOTE_CALLER();
    const unsigned thread = current->index;
    row_of[thread] = (const char*)row;
    meet(~0u, BY_FORM[matrices / 2][transposed]);
    return results[thread];
}

unsigned permute(unsigned low, unsigned high, unsigned nibbles) {
    const uint64_t eight = uint64_t(high) << 32 | low;
    unsigned bytes = 0;
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++, nibbles >>= 4) bytes |= unsigned(uint8_t(int8_t(eight >> (nibbles & 7) * 8) >> (nibbles >> 3 & 1) * 7)) << 8 * i;
    return bytes;
}

}  // namespace machine
