// Threefry-2x32 with 20 rounds (Salmon et al., 2011), used as JAX uses it. See draws.py.

#ifdef __CUDACC__
typedef unsigned Word;
FN Word to_word(V x) { return unsigned(x); }
FN V from_word(Word x) { return x; }
#else
typedef unsigned Word __attribute__((vector_size(4 * WIDTH)));
typedef int SignedWord __attribute__((vector_size(4 * WIDTH)));
FN Word to_word(V x) { return (Word)__builtin_convertvector(x, SignedWord); }
FN V from_word(Word x) { return __builtin_convertvector((SignedWord)x, V); }  // below 2^31
#endif

// Replaces a key by its hash of the counter (0, count).
FN void threefry(Word& high, Word& low, Word count) {
  constexpr int turns[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const Word keys[3] = {high, low, high ^ low ^ 0x1bd11bdau};
  low += count;
  UNROLL for (unsigned i = 0; i < 5; ++i) {
    UNROLL for (int j = 0; j < 4; ++j) {
      const int turn = turns[i % 2][j];
      high += low, low = (low << turn | low >> (32 - turn)) ^ high;
    }
    high += keys[(i + 1) % 3], low += keys[(i + 2) % 3] + (i + 1);
  }
}

FN V m_uniform(V a, V b, V c, V d, V number, V index) {
  Word high = to_word(a) << 16 | to_word(c), low = to_word(b) << 16 | to_word(d);
  threefry(high, low, to_word(number));
  threefry(high, low, to_word(index));
  if (!DOUBLE) return from_word((high ^ low) >> 9) * real(0x1p-23);
  return from_word(high >> 1) * real(0x1p-31) + from_word((high & 1) << 20 | low >> 12) * real(0x1p-52);
}
