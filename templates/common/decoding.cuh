// What the block decoders need.

using int8 = signed char;

INLINE unsigned pack(int a, int b, int c, int d) { return permute(permute(a, b, 0x40), permute(c, d, 0x40), 0x5410); }

INLINE unsigned byte_of(unsigned word, int byte) { return permute(word, 0, 0x4440 + byte); }

INLINE unsigned count_ones(unsigned bits) { return __popc(bits); }

// Bytes are converted in pairs, which the calls for both share.
INLINE float e4m3_from_byte(unsigned word, int byte) {
#if ARCH >= 89
    return half_from_bits(halves_from_e4m3(word >> byte / 2 * 16) >> byte % 2 * 16);
#else
    const unsigned halves = permute(word, 0, byte / 2 ? 0xb3a2 : 0x9180) << 7 & 0xbf80bf80u;
    return half_from_bits(halves >> byte % 2 * 16) * 256;
#endif
}

// Shared memory has each word of a code book COPIES times over, and a lane reads its own copy. With 32, no two lanes
// meet in a bank, where with one a look-up takes three turns.
template <int COPIES, int WORDS> INLINE void copy_book(unsigned* book, const unsigned (&stored)[WORDS], int thread, int threads) {
#pragma unroll 2
    for (int i = thread; i < WORDS * COPIES / 4; i += threads) {
        const unsigned word = COPIES == 1 ? 0 : stored[4 * i / COPIES];
        ((uint4*)book)[i] = COPIES == 1 ? ((const uint4*)stored)[i] : uint4{word, word, word, word};
    }
}

template <int COPIES> INLINE unsigned word_at(const unsigned* book, unsigned index) { return book[index * COPIES + threadIdx.x % COPIES]; }

// At `index` plus a byte of `word`. That takes one instruction, and not on the unit that shifts and masks keep busy.
template <int COPIES> INLINE unsigned word_at(const unsigned* book, unsigned index, unsigned word, int byte) {
    return *(const unsigned*)((const char*)book + __dp4a(word, 4u * COPIES << 8 * byte, 4 * (index * COPIES + threadIdx.x % COPIES)));
}

// The four nibbles of the first or second half. The compiler would move a shift up, and repeat the masks before it.
INLINE unsigned four_of(unsigned nibbles, bool second) { return second ? __dp2a_lo(nibbles, 0x100u, 0u) : nibbles; }

// Four codes from the table in a, b and so on. What is computed from all eight nibbles serves two calls.
INLINE unsigned pick_of_8(unsigned a, unsigned b, unsigned nibbles, bool second) {
    return permute(in_register(a), b, four_of(nibbles, second));
}

INLINE unsigned pick_of_16(unsigned a, unsigned b, unsigned c, unsigned d, unsigned nibbles, bool second) {
    const unsigned within = nibbles & 0x77777777u, halves = (nibbles >> 1 & 0x44444444u) | in_register(0x32103210u);
    return permute(pick_of_8(a, b, within, second), pick_of_8(c, d, within, second), four_of(halves, second));
}

// Where no code is negative, the wrong half of the table yields zero.
INLINE unsigned pick_of_16_small(unsigned a, unsigned b, unsigned c, unsigned d, unsigned nibbles, bool second) {
    return pick_of_8(a, b, nibbles, second) + pick_of_8(c, d, nibbles ^ 0x88888888u, second);
}

// Negates each byte whose twin in `signs` has its top bit set. None is zero, so every one borrows from the next.
INLINE unsigned negate(unsigned sizes, unsigned signs) {
    const unsigned chosen = permute(signs, 0, 0xba98);
    return (sizes & ~chosen) | ((0x01010100u - sizes) & chosen);
}

INLINE unsigned negate_odd(unsigned sizes, unsigned signs) { return sizes ^ (permute(signs, 0, 0xba98) & 0xfefefefeu); }
