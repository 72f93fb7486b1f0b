// The exchange: a row for each of a team's trajectories, through which its threads pass vectors.
// exchange.py places the vectors and the barriers.

#if EXCHANGE_SCRATCH
FN real* exchange(real* scratch) { return scratch; }
#else
extern __shared__ __align__(16) real shared_memory[];
FN real* exchange(real*) { return shared_memory; }
#endif
FN real* row(real* scratch) { return exchange(scratch) + seat() * EXCHANGE; }

// Zeros fill it up to the depth of a tensor-core product.
template <int N> FN void post(real* to, const V* x, M live) {
  constexpr int length = TILED ? (N + 7) / 8 * 8 : N;
  OVER(r, length) if (inside<length>(r)) (to + part())[r * G] = r < PER(N) ? keep(live & inside<N>(r), x[r]) : 0;
}

// The parts of a `gather`; see fields.py. A source is an array in memory, or a scalar.
FN V read(const real* source, int element) { return source[element]; }
FN V read(V source, int) { return source; }

#define OVER_RUN(r, i) \
  UNROLL_UP_TO(PER(PLACE + LENGTH) - PLACE / G, 16) for (int r = PLACE / G; r < PER(PLACE + LENGTH); ++r) \
    if (const int i = r * G + part() - PLACE; unsigned(i) < LENGTH)

template <int PLACE, int ELEMENT, int LENGTH, int STRIDE, class Source> FN void take_run(V* to, Source source) {
  OVER_RUN(r, i) to[r] = read(source, ELEMENT + i * STRIDE);
}

// A run whose elements stay in their threads.
template <int PLACE, int LENGTH> FN void keep_run(V* to, const V* from) { OVER_RUN(r, i) to[r] = from[r]; }

// A place that this source does not fill has the element -1.
template <int N, class Source> FN void take_listed(V* to, Source source, const int* elements) {
  OVER(r, N) if (inside<N>(r)) {
    const int element = elements[r * G + part()];
    if (element >= 0) to[r] = read(source, element);
  }
}
