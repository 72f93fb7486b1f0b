// Vectors on the CPU when there is one trajectory: its scalars fill whole registers, and element
// `r * WIDTH + l` of a vector is lane `l` of entry `r`.

#define PER(n) (((n) + WIDTH - 1) / WIDTH)
#define OVER_SHORT(r, n) _Pragma("GCC unroll 4") for (int r = 0; r < PER(n); ++r)
#if FIELD  // The body holds a whole pointwise network.
#define OVER(r, n) NO_UNROLL for (int r = 0; r < PER(n); ++r)
#else
#define OVER OVER_SHORT
#endif
typedef V Weight;

template <int N> FN V within(int r, V x) {
  return N % WIDTH ? keep(BY_LANE(real(l)) < real(N - r * WIDTH), x) : x;
}

FN V total(V x) {
  real parts[WIDTH];
  UNROLL for (int l = 0; l < WIDTH; ++l) parts[l] = x[l];
  UNROLL for (int apart = WIDTH / 2; apart; apart /= 2) {
    UNROLL for (int l = 0; l < apart; ++l) parts[l] += parts[l + apart];
  }
  return all(parts[0]);
}

FN V lowest(V x) {
  real least = x[0];
  UNROLL for (int l = 1; l < WIDTH; ++l) least = x[l] < least ? x[l] : least;
  return all(least);
}

template <int INDEX> FN V element(const V* x) { return all(x[INDEX / WIDTH][INDEX % WIDTH]); }
template <int INDEX> FN void put_element(V* x, V value) { x[INDEX / WIDTH][INDEX % WIDTH] = value[0]; }

template <int N> FN void zero(V* x) { __builtin_memset(x, 0, N * sizeof(V)); }
template <int N> FN void copy(V* to, const V* from) { OVER_SHORT(r, N) to[r] = from[r]; }

template <int N, int STRIDE> FN V entry(const real* from, int r) {
  V x = {};
  if (STRIDE == 1 && (r + 1) * WIDTH <= N) __builtin_memcpy(&x, from + r * WIDTH, sizeof x);
  else for (int l = 0; l < WIDTH && r * WIDTH + l < N; ++l) x[l] = from[(r * WIDTH + l) * STRIDE];
  return x;
}

template <int N, int STRIDE> FN void fetch(V* to, const real* from) {
  NO_UNROLL for (int r = 0; r < PER(N); ++r) to[r] = N == 1 ? all(*from) : entry<N, STRIDE>(from, r);
}
template <int N, int STRIDE> FN void fetch(V* to, int, const real* from) { fetch<N, STRIDE>(to, from); }

template <int N> FN void read_vector(V* to, const real* from, real padding) {
  to[PER(N) - 1] = all(padding);
  __builtin_memcpy(to, from, N * sizeof(real));
}
template <int N> FN void write_vector(real* to, const V* from) { __builtin_memcpy(to, from, N * sizeof(real)); }

// The parts of a `gather`. See fields.py.
struct Run {
  int place, element, length, stride;
};
FN void copy_run(V* vector, const void* source, Run run) {
  real* to = reinterpret_cast<real*>(vector) + run.place;
  const real* from = static_cast<const real*>(source) + run.element;
  if (run.stride == 1) __builtin_memcpy(to, from, run.length * sizeof(real));
  else for (int i = 0; i < run.length; ++i) to[i] = from[i * run.stride];
}
CALLED void copy_runs(V* vector, const void* source, const Run* runs, int count) {
  for (int i = 0; i < count; ++i) copy_run(vector, source, runs[i]);
}

template <int N, int DOWN, int COLUMNS, int ACROSS>
CALLED void matvec(const real* matrix, const V* x, V* __restrict out) {
  OVER_SHORT(r, N) out[r] = V{};
  NO_UNROLL for (int j = 0; j < COLUMNS; ++j) {
    const V value = all(x[j / WIDTH][j % WIDTH]);
    OVER_SHORT(r, N) gather(out[r], entry<N, DOWN>(matrix + j * ACROSS, r), value);
  }
}

template <int N, int COLUMNS> CALLED void add_outer(V* __restrict sums, const V* u, const V* v) {
  NO_UNROLL for (int j = 0; j < COLUMNS; ++j) {
    const V value = all(v[j / WIDTH][j % WIDTH]);
    OVER_SHORT(r, N) gather(sums[j * PER(N) + r], u[r], value);
  }
}

template <int N, int DOWN, int COLUMNS, int ACROSS> CALLED void flush(V* sums, real* to) {
  NO_UNROLL for (int j = 0; j < COLUMNS; ++j) NO_UNROLL for (int i = 0; i < N; ++i) {
    to[i * DOWN + j * ACROSS] += sums[j * PER(N) + i / WIDTH][i % WIDTH];
  }
}

template <int N, int DOWN, int COLUMNS, int ACROSS> FN void flush(V* sums, int, real* to) {
  flush<N, DOWN, COLUMNS, ACROSS>(sums, to);
  zero<PER(N) * COLUMNS>(sums);
}

// The same for a scalar, of which each lane has a part.
FN void flush_parts(V* sum, real* to) { *to += total(*sum)[0], *sum = V{}; }
FN void flush_parts(V* sum, int, real* to) { flush_parts(sum, to); }
