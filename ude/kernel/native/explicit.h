// An explicit Runge-Kutta step whose last stage is the next step's first.

constexpr int RECORD = HEADING + S * DC;
constexpr bool REUSES_SLOPE = true;
constexpr int FACTORS_SIZE = 0;
// The exponents of this step's error and of the last one's, in Gustafsson's PI controller.
constexpr real PRESENT = 0.7 / ERROR_ORDER, PAST = 0.4 / ERROR_ORDER;

// A loop over the stages before `end` that have a weight. In registers, a product with a weight of
// zero costs less than the test.
#if STAGES_IN_REGISTERS
#define EARLIER_STAGES(j, first, end, weights) SOME_STAGES(j, first, (end) == S ? S : S - 1)
#else
#define EARLIER_STAGES(j, first, end, weights) SOME_STAGES(j, first, end) if (EXCHANGES || weights[j] != 0)
#endif

struct Step {
  Rows<S, D> k;
  V y1[D], error[D];

  // `start + h * (weights . k)`, over the first `count` stages.
  template <class Out> FN void combine(Out out, const real* weights, int count, V h, const V* start) const {
    STATES(d, D) {
      V sum = weights[0] * k[0][d];
      EARLIER_STAGES(j, 1, count, weights) gather(sum, all(weights[j]), k[j][d]);
      out[d] = start ? m_fma(h, sum, start[d]) : h * sum;
    }
  }

  FN void take(const Weights& w, Span span, const V* y, const V* slope, Record record, Matrix scratch) {
    k.place(scratch);
    if (STAGES_IN_REGISTERS) UNROLL for (int j = 0; j < S; ++j) STATES(d, D) k[j][d] = all(real(0));
    const bool restart = (HAS_STOPS || BACKWARD || SWITCHED) && any(span.restart);
    STAGES (int i = 0; i < S; ++i) {
      if (i > 0 || restart) {
        if (i > 0) combine(y1, A[i], i, span.h, y);
        else STATES(d, D) y1[d] = y[d];
        if (BACKWARD) STATES(d, DC) (record + i * DC)[d] = y1[d];
        V rates[D];
        Memo memo(record, i);
        rhs(w, m_fma(all(NODES[i]), span.h, span.t), y1, rates, memo.values);
        memo.store();
        if (STAGES_IN_REGISTERS) UNROLL for (int j = 0; j < S; ++j) STATES(d, D) k[j][d] = j == i ? rates[d] : k[j][d];
        else STATES(d, D) k[i][d] = rates[d];
      }
      if (i == 0) STATES(d, D) k[0][d] = restart ? select(span.restart, k[0][d], slope[d]) : slope[d];
    }
    combine(error, ERROR, S, span.h, nullptr);
  }

  FN V last_slope(int d) const { return k[S - 1][d]; }

  // How far an entry would move in a whole step at its first pace, and at its last.
  FN V first_change(int d, V h) const { return h * k[0][d]; }
  FN V last_change(int d, V h) const { return h * k[S - 1][d]; }

  // y(theta) = y + sum of terms[p] * theta^(p + 1).
  FN void interpolant(V h, Rows<DENSE_ORDER, D>& terms) const {
    UNROLL for (int p = 0; p < DENSE_ORDER; ++p) combine(terms[p], DENSE[p], S, h, nullptr);
  }

#if WATCHES
  // Whether stability set this step's size. See stiffness.py.
  FN M pinned(const V* scale) const {
    V slopes = all(real(0)), states = all(real(0));
    STATES(d, D) {
      V apart = all(real(0));
      UNROLL for (int j = 0; j < S - 1; ++j) gather(apart, all(A[S - 1][j] - A[S - 2][j]), k[j][d]);
      const V a = rough_ratio(k[S - 1][d] - k[S - 2][d], scale[d]), b = rough_ratio(apart, scale[d]);
      gather(slopes, a, a);
      gather(states, b, b);
    }
    return summed(slopes) > PINNED * PINNED * summed(states);
  }
#endif
};

#if BACKWARD
// The exact transpose of `Step::take` and of the interpolant.
FN void undo_step(const Weights& w, Span span, M live, Record record, Adjoint& pull, Sums& sums, Matrix scratch) {
  Rows<S, DC> k;  // cotangents
  V start[DC];
  k.place(scratch);
  SOME_STAGES(i, 0, S) STATES(d, DC) {
    V sum = all(real(0));
    if (LOOKS_INSIDE) UNROLL for (int p = 0; p < DENSE_ORDER; ++p) {
      if (DENSE[p][i] != 0) gather(sum, all(DENSE[p][i]), pull.dense[p + 1][d]);
    }
    k[i][d] = i == S - 1 ? m_fma(span.h, sum, pull.slope[d]) : span.h * sum;
  }
  STATES(d, DC) start[d] = pull.dense[0][d];
  const bool restart = any(span.restart);
  STAGES (int i = S - 1; i >= 0; --i) {
    if (i == 0 && !restart) continue;
    const M used = i > 0 ? live : span.restart;
    V y[DC], ct[DC], g[DC];
    STATES(d, DC) y[d] = (record + i * DC)[d];
    if (STAGES_IN_REGISTERS) UNROLL for (int j = 0; j < S; ++j) STATES(d, DC) ct[d] = j == 0 || j == i ? k[j][d] : ct[d];
    else STATES(d, DC) ct[d] = k[i][d];
    const V t = m_fma(all(NODES[i]), span.h, span.t);
    Memo memo(record, i);
    memo.load(w, t, y);
    rhs_vjp(w, t, y, memo.values, ct, used, g, sums);
    STATES(d, DC) {
      if (i == S - 1) g[d] += pull.end[d];
      start[d] += i > 0 ? g[d] : keep(used, g[d]);
      const V scaled = span.h * g[d];
      if (i > 0) EARLIER_STAGES(j, 0, i, A[i]) gather(k[j][d], all(A[i][j]), scaled);
    }
  }
  STATES(d, DC) {
    pull.end[d] = select(live, start[d], pull.end[d]);
    pull.slope[d] = select(live, keep(no(span.restart), k[0][d]), pull.slope[d]);
  }
}
#endif
