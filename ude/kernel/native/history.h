// The past of a model with delays: each step's interpolant, and in reverse its cotangent. Entry 0 is
// the initial state. A row ends in the delays, and then in a piece for each. See delays.py.

enum { ENDS, STARTS, PACE, TERMS, PULLS = TERMS + (DEGREE + 1) * D };
constexpr int PIECE = 2 + (DEGREE + 1) * NS, ENTRY = PULLS + BACKWARD * (DEGREE + 1) * NS;
static_assert(ENTRY <= ENTRY_SIZE && DENSE_ORDER <= DEGREE, "geometry.py sizes the history");

FN V lag(const Context& w, int j) { return w.row[ROW_GIVEN - LAGS + j]; }
FN real* entry_of(const Context& w, int l, i64 index) { return w.history[l] + index * ENTRY; }

// A step's first and last stage read their own side of a time that lies one delay after a stop.
FN void focus(Context& w, V from, V to) {
  const V margin = at_most(8 * EPS * to, real(0.5) * (to - from));
  w.now = from, w.early = from + margin, w.late = to - margin;
}

// Puts into the row the pieces that hold the times one delay before `t`.
FN void recall(const Context& w, V t) {
  UNROLL for (int j = 0; j < LAGS; ++j) {
    const V then = at_most(at_most(at_least(t, w.early), w.late) - lag(w, j), w.now);
    EACH(l, w.busy & ((then <= w.from[j]) | (then > w.to[j]))) {
      int index = LANE_OF(w.cursor[j], l);
      while (LANE_OF(then, l) > entry_of(w, l, index)[ENDS]) ++index;
      while (index && LANE_OF(then, l) <= entry_of(w, l, index - 1)[ENDS]) --index;
      const real* entry = entry_of(w, l, index);
      LANE(w.cursor[j], l) = index;
      LANE(w.from[j], l) = index ? entry[STARTS] : -INFINITE, LANE(w.to[j], l) = entry[ENDS];
      V* piece = w.row + ROW_GIVEN + j * PIECE;
      LANE(piece[0], l) = entry[STARTS], LANE(piece[1], l) = entry[PACE];
      UNROLL for (int c = 0; c < COPIES; ++c) UNROLL for (int i = 0; i < PIECE - 2; ++i) {
        LANE(piece[c * ROW_VALUES + 2 + i], l) = entry[TERMS + i / NS * D + c * DC + i % NS];
      }
    }
  }
}

// Adds the cotangents of those pieces to their entries.
FN void deposit(const Context& w, Totals& a, M live) {
  UNROLL for (int j = 0; j < LAGS; ++j) {
    V* sums = a.row + ROW_GIVEN + j * PIECE + 2;
    if (leader()) EACH(l, live) {
      real* pulls = entry_of(w, l, LANE_OF(w.cursor[j], l)) + PULLS;
      UNROLL for (int i = 0; i < PIECE - 2; ++i) pulls[i] += LANE_OF(sums[i], l);
    }
    UNROLL for (int i = 0; i < PIECE - 2; ++i) sums[i] = all(real(0));
  }
}

// `term(p, d)` gives an entry's coefficient of the share of the step to the power `p`.
template <class Term> FN void remember(const Context& w, M kept, I index, V from, V to, V pace, Term term) {
  EACH(l, kept) {
    real* entry = entry_of(w, l, LANE_OF(index, l));
    entry[ENDS] = LANE_OF(to, l), entry[STARTS] = LANE_OF(from, l), entry[PACE] = LANE_OF(pace, l);
    UNROLL for (int p = 0; p <= DEGREE; ++p) STATES(d, D) entry[TERMS + p * D + d] = LANE_OF(term(p, d), l);
  }
}

FN void begin_history(Context& w, M fresh, const V* y) {
  const V zero = all(real(0));
  remember(w, fresh, all_int(0), zero, zero, zero, [&](int p, int d) { return p ? zero : y[d]; });
  UNROLL for (int j = 0; j < LAGS; ++j) {
    w.cursor[j] = select(fresh, all_int(0), w.cursor[j]), w.from[j] = select(fresh, all(INFINITE), w.from[j]);
  }
  focus(w, zero, zero);
}

// A longer step would need its own interpolant.
FN V shortest_lag(const Context& w) {
  V shortest = all(INFINITE);
  UNROLL for (int j = 0; j < LAGS; ++j) shortest = select(lag(w, j) > 0, at_most(shortest, lag(w, j)), shortest);
  return shortest;
}

#if BACKWARD
FN void clear_pulls(const Context& w, M used, I steps) {
  if (leader()) EACH(l, used) NO_UNROLL for (int index = 0; index <= LANE_OF(steps, l); ++index) {
    UNROLL for (int i = PULLS; i < ENTRY; ++i) entry_of(w, l, index)[i] = 0;
  }
}

template <int POWERS> FN void add_pulls(const Context& w, M live, I index, V (*dense)[DC]) {
  settle();
  EACH(l, live) UNROLL for (int p = 0; p < POWERS; ++p) {
    add_states(dense[p], l, entry_of(w, l, LANE_OF(index, l)) + PULLS + p * NS);
  }
}
#endif
