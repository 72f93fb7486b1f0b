// A stiffly accurate Rosenbrock step. Stage i solves
//   (I / (gamma h) - J) k_i = f(t + c_i h, y + sum a_ij k_j) + sum (C_ij / h) k_j + gamma_i h df/dt.
// The result is the last stage's state plus its k, and that k is the error estimate.

constexpr int RECORD = HEADING + (S + 1) * D;
constexpr bool REUSES_SLOPE = false;
constexpr real PRESENT = 1.0 / ERROR_ORDER, PAST = 0;

// The parts of what `linear` returns. For a tangent, their tangents follow.
constexpr int IN_TIME = DC, JACOBIAN = 2 * DC, LINEAR = DC * (DC + 2);

FN void linearise(const Weights& w, Span span, const V* y, V* parts, Factors& lu) {
  linear(w, span.t, y, parts, nullptr);
  // An infinite slope, as of sqrt(y) at 0, is left out. Error control covers for it.
  MATRIX (int i = IN_TIME; i < LINEAR; ++i) parts[i] = keep(m_abs(parts[i]) < INFINITE, parts[i]);
  lu.factor(1 / (GAMMAS[0] * span.h), parts + JACOBIAN);
}

FN void stage_state(int i, const V* y, const V (*k)[D], V* out) {
  STATES(d, D) {
    V sum = all(real(0));
    STAGES (int j = 0; j < i; ++j) gather(sum, all(A[i][j]), k[j][d]);
    out[d] = y[d] + sum;
  }
}

struct Step {
  V k[S][D], y1[D], error[DC];

  FN void take(const Weights& w, Span span, const V* y, const V*, Record record) {
    V parts[D / DC * LINEAR];
    Factors lu;
    linearise(w, span, y, parts, lu);
    const V rate = 1 / span.h;
    STAGES (int i = 0; i < S; ++i) {
      V r[D];
      if (i == 0) {
        STATES(d, D) r[d] = parts[d / DC * LINEAR + d % DC];
      } else {
        stage_state(i, y, k, y1);
        rhs(w, m_fma(all(NODES[i]), span.h, span.t), y1, r, nullptr);
      }
      STATES(d, D) {
        V sum = all(real(0));
        STAGES (int j = 0; j < i; ++j) gather(sum, all(COUPLING[i][j]), k[j][d]);
        gather(r[d], sum, rate);
        if (GAMMAS[i] != 0) gather(r[d], GAMMAS[i] * span.h, parts[d / DC * LINEAR + IN_TIME + d % DC]);
      }
      lu.solve(r);
#if TANGENT
      MATRIX (int d = 0; d < DC; ++d) MATRIX (int e = 0; e < DC; ++e) {
        gather(r[DC + d], parts[LINEAR + JACOBIAN + d * DC + e], r[e]);
      }
      lu.solve(r + DC);
#endif
      STATES(d, D) k[i][d] = r[d];
      if (BACKWARD) STATES(d, D) record[(i + 1) * D + d] = r[d];
    }
    STATES(d, D) y1[d] += k[S - 1][d];
    STATES(d, DC) error[d] = k[S - 1][d];
    if (BACKWARD) STATES(d, D) record[d] = y[d];
  }

  FN const V* last_slope() const { return nullptr; }
};

#if BACKWARD
// The exact transpose of `Step::take`, with the Jacobian's own dependence on state and parameters.
FN void undo_step(const Weights& w, Span span, M live, Record record, Pull& pull, Sums& sums) {
  V y[D], k[S][D], parts[LINEAR], d_k[S][D], d_parts[LINEAR], start[D], g[D];
  STATES(d, D) y[d] = record[d];
  STAGES (int i = 0; i < S; ++i) STATES(d, D) {
    k[i][d] = record[(i + 1) * D + d];
    d_k[i][d] = i == S - 1 ? pull.end[d] : all(real(0));
  }
  Factors lu;
  linearise(w, span, y, parts, lu);
  MATRIX (int i = 0; i < LINEAR; ++i) d_parts[i] = all(real(0));
  STATES(d, D) start[d] = all(real(0));
  const V rate = 1 / span.h;
  STAGES (int i = S - 1; i >= 0; --i) {
    V r[D], state[D];
    STATES(d, D) r[d] = d_k[i][d];
    lu.solve_transposed(r);
    MATRIX (int d = 0; d < D; ++d) {
      MATRIX (int e = 0; e < D; ++e) gather(d_parts[JACOBIAN + d * D + e], r[d], k[i][e]);
      if (GAMMAS[i] != 0) gather(d_parts[IN_TIME + d], GAMMAS[i] * span.h, r[d]);
      if (i == 0) d_parts[d] = r[d];
    }
    if (i == 0) continue;
    stage_state(i, y, k, state);
    rhs_vjp(w, m_fma(all(NODES[i]), span.h, span.t), state, nullptr, r, live, g, sums);
    STATES(d, D) {
      if (i == S - 1) g[d] += pull.end[d];
      start[d] += g[d];
      STAGES (int j = 0; j < i; ++j) {
        gather(d_k[j][d], all(A[i][j]), g[d]);
        gather(d_k[j][d], COUPLING[i][j] * rate, r[d]);
      }
    }
  }
  linear_vjp(w, span.t, y, nullptr, d_parts, live, g, sums);
  STATES(d, D) pull.end[d] = select(live, start[d] + g[d], pull.end[d]);
}
#endif
