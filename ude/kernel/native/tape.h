// One step, as the stepper and a method see it, and its record for the backward pass.

// The GPU interleaves the records of a warp's trajectories.
struct Record {
  V *first, *memos;
  // Whether a GPU has room for the memos. A null pointer would not do: ptxas 12.9 and 13.0 can
  // schedule its test before the zero has arrived.
  bool remembers;
  FN V& operator[](int i) const { return first[i * TAPE_STRIDE]; }
  FN Record operator+(int i) const { return {first + i * TAPE_STRIDE, memos, remembers}; }
};

// The costly values that `rhs` leaves for `rhs_vjp` at one stage.
#if defined __CUDACC__ && BACKWARD
struct Memo {
  V values[MEMO + 1], *kept;
  bool is_kept;
  FN Memo(Record record, int stage) : kept(record.memos + stage * MEMO * TEAM), is_kept(record.remembers) {}
  FN void store() const {
    if (is_kept) UNROLL for (int i = 0; i < MEMO; ++i) __stcs(kept + i * TEAM, values[i]);
  }
  FN void load(const Weights& w, V t, const V* y) {
    if (!MEMO) return;
    if (!is_kept) return rhs_memo(w, t, y, nullptr, values);
    UNROLL for (int i = 0; i < MEMO; ++i) values[i] = __ldcs(kept + i * TEAM);
  }
};
#else
struct Memo {
  V* values;
  FN Memo(Record record, int stage) : values(record.memos + stage * MEMO) {}
  FN void store() const {}
  FN void load(const Weights&, V, const V*) {}
};
#endif

// Every record starts with these. The method's own part follows.
enum {
  FROM, TO, KIND,
#if SWITCHED
  REACHED, SHARE,  // the time at which a root ended the step, and its share of the step
  ACTED, NOW,      // what was done after the step, and when
  MODES,
  ACT = MODES + HELD * G,  // the state before the act, and its facts
  HEADING = ACT + (MOVES ? 3 * DC + 3 : 0)
#else
  HEADING
#endif
};
constexpr real SKIPPED = 0, CONTINUED = 1, RESTARTED = 2;  // of KIND
constexpr real SWITCH = 1, STOP = 2;                       // of ACTED

struct Span {
  V t, h;     // both negative in a backward solve
  M restart;  // the lanes that cannot reuse the last step's final slope
};

// A step's interpolant, as a function of the share of the step.
struct Arc {
  V s, to, size, sign;
  const V* y;
  Rows<DENSE_ORDER, D> terms;

  FN V at(int d, V theta) const {
    V sum = terms[DENSE_ORDER - 1][d];
    UNROLL for (int p = DENSE_ORDER - 2; p >= 0; --p) sum = m_fma(sum, theta, terms[p][d]);
    return m_fma(sum, theta, y[d]);
  }
  FN V time(V theta) const { return select(theta < 1, at_most(m_fma(theta, size, s), to), to); }
};

// What is known of the gradient when a step is undone.
struct Adjoint {
  V end[DC];    // the cotangent of the state at the step's end, and afterwards at its start
  V slope[DC];  // likewise, of the slope that neighbouring steps share
  V dense[DENSE_ORDER + 1][DC];  // sums of cotangent * theta^p over the points inside the step
};

// Whether any point inside a step is used.
constexpr bool LOOKS_INSIDE = INTERPOLATES || SWITCHED || DELAYED;
