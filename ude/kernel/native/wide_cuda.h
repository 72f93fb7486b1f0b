// Vectors on the GPU: element `r * G + part()` is entry `r` of one thread's array.
// Short arrays are only indexed in unrolled loops, so they stay in registers.

#define PER(n) (((n) + G - 1) / G)
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_UP_TO(count, most) PRAGMA(unroll((count) <= (most) ? (most) : 2))
#define OVER(r, n) UNROLL_UP_TO(PER(n), 16) for (int r = 0; r < PER(n); ++r)
#define OVER_SHORT OVER
#define OVER_LONG(r, n) NO_UNROLL for (int r = 0; r < PER(n); ++r)
typedef real Weight;

constexpr int IN_REGISTERS = 128;  // the longest array that is worth unrolling

template <int N> FN bool inside(int r) { return N % G == 0 || r * G + part() < N; }
template <int N> FN V within(int r, V x) { return keep(inside<N>(r), x); }

// Joins `x` over each THREADS neighbouring threads, in an order that they all share.
template <int THREADS, class T, class Join> FN T joined(T x, Join join, unsigned mask = WARP) {
  UNROLL for (int apart = (THREADS < 32 ? THREADS : 32) / 2; apart; apart /= 2) x = join(x, __shfl_xor_sync(mask, x, apart));
  if constexpr (THREADS > 32) {
    __shared__ T parts[WARPS];
    __syncthreads();
    parts[warp()] = x;
    __syncthreads();
    x = parts[0];
    UNROLL for (int i = 1; i < WARPS; ++i) x = join(x, parts[i]);
  }
  return x;
}

FN V total(V x, unsigned mask = WARP) { return joined<G>(x, [](V a, V b) { return a + b; }, mask); }
FN V lowest(V x) { return joined<G>(x, [](V a, V b) { return at_most(a, b); }); }
FN int most_in_team(int x) { return joined<TEAM>(x, [](int a, int b) { return a > b ? a : b; }); }

FN V from_part(V x, int giver) {
  if constexpr (G > 32) {
    __shared__ V given;
    __syncthreads();
    if (part() == giver) given = x;
    __syncthreads();
    return given;
  } else {
    return G == 1 ? x : __shfl_sync(WARP, x, giver, G);
  }
}
template <int INDEX> FN V element(const V* x) { return from_part(x[INDEX / G], INDEX % G); }
template <int INDEX> FN void put_element(V* x, V value) {
  if (part() == INDEX % G) x[INDEX / G] = value;
}

template <int N> FN void zero(V* x) {
  UNROLL_UP_TO(N, IN_REGISTERS) for (int r = 0; r < N; ++r) x[r] = 0;
}

template <int N> FN void copy(V* to, const V* from) { OVER(r, N) to[r] = from[r]; }

template <int N, int STRIDE> FN V entry(const real* from, int r) {
  return N == 1 ? *from : inside<N>(r) ? (from + part() * STRIDE)[r * G * STRIDE] : real(0);
}
template <int N, int STRIDE> FN void fetch(V* to, const real* from) { OVER(r, N) to[r] = entry<N, STRIDE>(from, r); }
template <int N, int STRIDE> FN void fetch(V* to, int, const real* from) { fetch<N, STRIDE>(to, from); }

// Keeps the compiler from reading a loop's weights once for all turns, which no registers could hold.
FN void read_again() { asm volatile("" ::: "memory"); }
// layout.py sees to it that several weights can be read at once.
FN const real* aligned(const real* weights) { return static_cast<const real*>(__builtin_assume_aligned(weights, 16)); }

template <int N> FN void read_vector(V* to, const real* from, real padding) {
  OVER(r, N) to[r] = inside<N>(r) ? from[r * G + part()] : padding;
}
template <int N> FN void write_vector(real* to, const V* from) {
  OVER(r, N) if (inside<N>(r)) to[r * G + part()] = from[r];
}

// Calls `use(j, x[j])` for each element of a vector, in every thread.
template <int N, bool WHOLE, class Use> FN void for_elements(const V* x, Use use) {
  UNROLL_UP_TO(WHOLE ? 0 : N, 32) for (int r = 0; r < PER(N); ++r) {
    UNROLL_UP_TO(G, 32) for (int p = 0; p < G; ++p) {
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

// Adds the sum over a warp's trajectories to a gradient. Barriers fix the order of the additions, so
// they are atomic only in order not to wait for the memory.
template <int N, int DOWN, int COLUMNS, int ACROSS> FN void flush(V* sums, real* to) {
  for_sums<N, DOWN, COLUMNS, ACROSS>(sums, [&](V sum, int place, bool mine) {
    UNROLL for (int apart = 16; apart >= G; apart /= 2) sum += __shfl_xor_sync(WARP, sum, apart);
    if (mine && lane() < G) atomicAdd(to + place, sum);
  });
  __syncwarp();
}

// The same for a scalar, of which each thread has a part.
FN void flush_parts(V* sum, real* to) {
  const V all = joined<32>(*sum, [](V a, V b) { return a + b; });
  if (lane() == 0) atomicAdd(to, all);
  __syncwarp();
}

// The lanes of this trajectory, which may be alone in what it does next.
FN unsigned own_lanes() { return G >= 32 ? WARP : WARP >> (32 - G) % 32 << (lane() - part()); }
FN void meet_alone() { G > 32 ? __syncthreads() : __syncwarp(own_lanes()); }

// Moves one trajectory's sum to its own gradient.
template <int N, int DOWN, int COLUMNS, int ACROSS> FN void flush(V* sums, int, real* to) {
  for_sums<N, DOWN, COLUMNS, ACROSS>(sums, [&](V& sum, int place, bool mine) {
    if (mine) to[place] += sum;
    sum = 0;
  });
  meet_alone();
}

FN void flush_parts(V* sum, int l, real* to) {
  *sum = total(*sum, own_lanes());
  flush<1, 0, 1, 0>(sum, l, to);
}
