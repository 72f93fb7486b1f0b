// Vectors on the GPU: element `r * G + part()` is entry `r` of one thread's array.
// Short arrays are only indexed in unrolled loops, so they stay in registers.

#define PER(n) (((n) + G - 1) / G)
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_UP_TO(count, most) PRAGMA(unroll((count) <= (most) ? (most) : 2))
#define OVER(r, n) UNROLL_UP_TO(PER(n), 16) for (int r = 0; r < PER(n); ++r)
#define OVER_SHORT OVER
typedef real Weight;

constexpr int IN_REGISTERS = 128;  // the longest array that is worth unrolling

template <int N> FN bool inside(int r) { return N % G == 0 || r * G + part() < N; }
template <int N> FN V within(int r, V x) { return keep(inside<N>(r), x); }

FN V total(V x) {
  UNROLL for (int apart = G / 2; apart; apart /= 2) x += __shfl_xor_sync(WARP, x, apart);
  return x;
}

FN V lowest(V x) {
  UNROLL for (int apart = G / 2; apart; apart /= 2) x = at_most(x, __shfl_xor_sync(WARP, x, apart));
  return x;
}

FN V from_part(V x, int part) { return G == 1 ? x : __shfl_sync(WARP, x, part, G); }
template <int INDEX> FN V element(const V* x) { return from_part(x[INDEX / G], INDEX % G); }
template <int INDEX> FN void put_element(V* x, V value) {
  if (part() == INDEX % G) x[INDEX / G] = value;
}

template <int N> FN void zero(V* x) {
  UNROLL_UP_TO(N, IN_REGISTERS) for (int r = 0; r < N; ++r) x[r] = 0;
}

template <int N, int STRIDE> FN void fetch(V* to, const real* from) {
  OVER(r, N) to[r] = N == 1 ? *from : inside<N>(r) ? from[(r * G + part()) * STRIDE] : real(0);
}
template <int N, int STRIDE> FN void fetch(V* to, int, const real* from) { fetch<N, STRIDE>(to, from); }

// Calls `use(j, x[j])` for each element of a vector, in every thread.
template <int N, bool WHOLE, class Use> FN void for_elements(const V* x, Use use) {
  UNROLL_UP_TO(WHOLE ? 0 : N, 32) for (int r = 0; r < PER(N); ++r) {
    UNROLL for (int p = 0; p < G; ++p) {
      if (r * G + p < N) use(r * G + p, from_part(x[r], p));
    }
  }
}

template <int N, int DOWN, int COLUMNS, int ACROSS>
FN void matvec(const real* matrix, const V* x, V* out) {
  OVER(r, N) out[r] = 0;
  matrix += part() * DOWN;
  for_elements<COLUMNS, COLUMNS <= IN_REGISTERS>(x, [&](int j, V value) {
    OVER(r, N) if (inside<N>(r)) gather(out[r], __ldg(matrix + r * G * DOWN + j * ACROSS), value);
  });
}

template <int N, int COLUMNS> FN void add_outer(V* sums, const V* u, const V* v) {
  for_elements<COLUMNS, PER(N) * COLUMNS <= IN_REGISTERS>(v, [&](int j, V value) {
    OVER(r, N) gather(sums[r * COLUMNS + j], u[r], value);
  });
}

// Calls `use(the sum, its place in the gradient, whether this thread answers for it)`.
template <int N, int DOWN, int COLUMNS, int ACROSS, class Use> FN void for_sums(V* sums, Use use) {
  UNROLL_UP_TO(PER(N) * COLUMNS, IN_REGISTERS) for (int k = 0; k < PER(N) * COLUMNS; ++k) {
    const int r = k / COLUMNS, i = r * G + part();
    use(sums[k], i * DOWN + k % COLUMNS * ACROSS, i < N);
  }
}

// Adds the sum over the warp's trajectories to a gradient.
template <int N, int DOWN, int COLUMNS, int ACROSS> FN void flush(V* sums, real* to) {
  for_sums<N, DOWN, COLUMNS, ACROSS>(sums, [&](V sum, int place, bool mine) {
    UNROLL for (int apart = 16; apart >= G; apart /= 2) sum += __shfl_xor_sync(WARP, sum, apart);
    if (mine && threadIdx.x % 32 < G) to[place] += sum;
  });
  __syncwarp();
}

// Moves one trajectory's sum to its own gradient.
template <int N, int DOWN, int COLUMNS, int ACROSS> FN void flush(V* sums, int, real* to) {
  for_sums<N, DOWN, COLUMNS, ACROSS>(sums, [&](V& sum, int place, bool mine) {
    if (mine) to[place] += sum;
    sum = 0;
  });
  __syncwarp(WARP >> (32 - G) << (threadIdx.x % 32 - part()));
}
