// A stiffly accurate Rosenbrock step. Stage i solves
//   (M / (gamma h) - J) k_i = f(t + c_i h, y + sum a_ij k_j) + M sum (C_ij / h) k_j + gamma_i h df/dt.
// M is the mass matrix, as a rule the identity.
// The result is the last stage's state plus its k, and that k is the error estimate.

constexpr int RECORD = HEADING + (S + 1) * DC;
constexpr bool REUSES_SLOPE = false;
constexpr real PRESENT = 1.0 / ERROR_ORDER, PAST = 0;

// The parts of what `linear` returns. With a tangent, their tangents follow. A SPARSE Jacobian has no
// tangent or cotangent of its own: `slope` is its product with a stage, and has both.
constexpr int IN_TIME = DC, JACOBIAN = 2 * DC, LINEAR = JACOBIAN + JACOBIAN_SIZE, PARTS = (SPARSE ? 1 : COPIES) * LINEAR;
static_assert(!MATRIX_SCRATCH || FACTORS_SIZE + (1 + (D > DC || BACKWARD)) * LINEAR <= MATRIX_SCRATCH,
              "geometry.py sizes the scratch");

// The parts of the state alone, and not of its tangent, are factored.
FN void factor(Span span, Matrix parts, Factors& lu) {
  // An infinite slope is left out. Error control covers for it.
  MATRIX (int i = IN_TIME; i < LINEAR; ++i) parts[i] = keep(m_abs(parts[i]) < INFINITE, parts[i]);
  lu.factor(1 / (GAMMAS[0] * span.h), parts + JACOBIAN);
}

// One entry of M x, or of its transpose's product.
template <bool TRANSPOSED> FN V weighed(const V* x, int d) {
#if CONSTRAINED
  V sum = all(real(0));
  STATES(e, DC) if (const real mass = TRANSPOSED ? MASS[e][d] : MASS[d][e]) gather(sum, all(mass), x[e]);
  return sum;
#else
  return x[d];
#endif
}

template <int N> FN void stage_state(int i, const V* y, const V (*k)[N], V* out) {
  STATES(d, N) {
    V sum = all(real(0));
    STAGES (int j = 0; j < i; ++j) gather(sum, all(A[i][j]), k[j][d]);
    out[d] = y[d] + sum;
  }
}

// The change of time and state along which stage `i` feels the Jacobian.
FN void stage_direction(int i, Span span, const V* k, V* out) {
  out[0] = GAMMAS[i] * span.h;
  STATES(d, DC) out[1 + d] = k[d];
}

struct Step {
  V k[S][D], y1[D], error[D];

  FN void take(const Weights& w, Span span, const V* y, const V*, Record record, Matrix scratch) {
    LOCAL_MATRIX(factors, FACTORS_SIZE, 0);
    LOCAL_MATRIX(parts, PARTS, FACTORS_SIZE);
    Factors lu = {factors};
    linear(w, span.t, y, parts, nullptr);
    factor(span, parts, lu);
    const V rate = 1 / span.h;
    STAGES (int i = 0; i < S; ++i) {
      V r[D];
      if (i == 0 && PARTS == COPIES * LINEAR) {
        STATES(d, D) r[d] = parts[d / DC * LINEAR + d % DC];
      } else {
        stage_state(i, y, k, y1);
        rhs(w, m_fma(all(NODES[i]), span.h, span.t), y1, r, nullptr);
      }
      V earlier[D] = {};
      STATES(d, D) STAGES (int j = 0; j < i; ++j) gather(earlier[d], all(COUPLING[i][j]), k[j][d]);
      STATES(d, D) {
        gather(r[d], weighed<false>(earlier + d / DC * DC, d % DC), rate);
        if (GAMMAS[i] != 0 && (d < DC || !SPARSE)) gather(r[d], GAMMAS[i] * span.h, parts[d / DC * LINEAR + IN_TIME + d % DC]);
      }
      lu.solve(r);
      if constexpr (D > DC) {
#if SPARSE && (TANGENT || PROBED)
        V direction[1 + DC], change[DC];
        stage_direction(i, span, r, direction);
        slope(w, span.t, y, change, direction);
        STATES(d, DC) r[DC + d] += change[d];
#else
        MATRIX (int d = 0; d < DC; ++d) MATRIX (int e = 0; e < DC; ++e) {
          gather(r[DC + d], parts[LINEAR + JACOBIAN + d * DC + e], r[e]);
        }
#endif
        lu.solve(r + DC);
      }
      STATES(d, D) k[i][d] = r[d];
      if (BACKWARD) STATES(d, DC) record[(i + 1) * DC + d] = r[d];
    }
    STATES(d, D) y1[d] += error[d] = k[S - 1][d];
    if (BACKWARD) STATES(d, DC) record[d] = y[d];
  }

  FN V last_slope(int) const { return V{}; }

  FN V term(int p, int d) const {
    V sum = all(real(0));
    STAGES (int j = 0; j < S; ++j) gather(sum, all(DENSE[p][j]), k[j][d]);
    return sum;
  }

  FN V first_change(int d, V) const { return term(0, d); }
  FN V last_change(int d, V) const {
    V sum = all(real(0));
    UNROLL for (int p = 0; p < DENSE_ORDER; ++p) gather(sum, all(real(p + 1)), term(p, d));
    return sum;
  }

  FN void interpolant(V, Rows<DENSE_ORDER, D>& terms) const {
    UNROLL for (int p = 0; p < DENSE_ORDER; ++p) STATES(d, D) terms[p][d] = term(p, d);
  }
};

#if BACKWARD
// The exact transpose of `Step::take`, with the Jacobian's own dependence on state and parameters.
FN void undo_step(const Weights& w, Span span, M live, Record record, Adjoint& pull, Sums& sums, Matrix scratch) {
  V y[DC], k[S][DC], d_k[S][DC], start[DC], g[DC];
  STATES(d, DC) y[d] = record[d], start[d] = pull.dense[0][d];
  STAGES (int i = 0; i < S; ++i) STATES(d, DC) {
    k[i][d] = record[(i + 1) * DC + d];
    d_k[i][d] = i == S - 1 ? pull.end[d] : all(real(0));
    if (LOOKS_INSIDE) UNROLL for (int p = 0; p < DENSE_ORDER; ++p) {
      gather(d_k[i][d], all(DENSE[p][i]), pull.dense[p + 1][d]);
    }
  }
  LOCAL_MATRIX(factors, FACTORS_SIZE, 0);
  LOCAL_MATRIX(parts, LINEAR, FACTORS_SIZE);
  Factors lu = {factors};
#if SPARSE
  linear(w, span.t, y, parts, nullptr);
#else
  linear_value(w, span.t, y, parts, nullptr);
  LOCAL_MATRIX(d_parts, LINEAR, FACTORS_SIZE + LINEAR);
  MATRIX (int i = 0; i < LINEAR; ++i) d_parts[i] = all(real(0));
#endif
  factor(span, parts, lu);
  const V rate = 1 / span.h;
  STAGES (int i = S - 1; i >= 0; --i) {
    V r[DC], state[DC];
    STATES(d, DC) r[d] = d_k[i][d];
    lu.solve_transposed(r);
#if SPARSE
    V direction[1 + DC];
    stage_direction(i, span, k[i], direction);
    slope_vjp(w, span.t, y, direction, r, live, g, sums);
    STATES(d, DC) start[d] += g[d];
#else
    MATRIX (int d = 0; d < DC; ++d) {
      MATRIX (int e = 0; e < DC; ++e) gather(d_parts[JACOBIAN + d * DC + e], r[d], k[i][e]);
      if (GAMMAS[i] != 0) gather(d_parts[IN_TIME + d], GAMMAS[i] * span.h, r[d]);
      if (i == 0) d_parts[d] = r[d];
    }
    if (i == 0) continue;
#endif
    stage_state(i, y, k, state);
    rhs_vjp(w, m_fma(all(NODES[i]), span.h, span.t), state, nullptr, r, live, g, sums);
    STATES(d, DC) {
      if (i == S - 1) g[d] += pull.end[d];
      start[d] += g[d];
      const V heavy = weighed<true>(r, d);
      STAGES (int j = 0; j < i; ++j) {
        gather(d_k[j][d], all(A[i][j]), g[d]);
        gather(d_k[j][d], COUPLING[i][j] * rate, heavy);
      }
    }
  }
#if !SPARSE
  linear_vjp(w, span.t, y, nullptr, d_parts, live, g, sums);
  STATES(d, DC) start[d] += g[d];
#endif
  STATES(d, DC) pull.end[d] = select(live, start[d], pull.end[d]);
}
#endif
