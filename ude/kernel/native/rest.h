// Power iteration, by differences, on the states that start at rest. See rest.py.

FN V size_of(V y, V rtol, V atol) { return m_abs(y) + rough_ratio(atol, at_least(rtol, all(STILL))); }

struct Probe {
  static constexpr real NUDGE = DOUBLE ? 1.5e-8 : 3.5e-4;  // the root of EPS
  V reach[DC];  // a state's nudge, or 0 if it moves
  V way[DC];    // the iterate, in nudges
  V growth = all(real(0)), before = all(real(0)), cosine = all(real(0));

  // `first` and `second` are slopes that lie `span` apart. Returns whether any state rests.
  FN M begin(const V* y, const V* first, const V* second, V span, V rtol, const V* atol) {
    M found = {};
    STATES(d, DC) {
      const V size = size_of(y[d], rtol, atol[d]);
      const M rests = (m_abs(first[d]) + m_abs(second[d])) * span <= STILL * size;
      reach[d] = keep(rests, NUDGE * size);
      way[d] = keep(rests, all(real((7 * d + 3) % 11 - 5.3) / 6));
      found |= rests;
    }
    return found;
  }

  FN void nudge(const V* y, V* point) const { STATES(d, DC) point[d] = m_fma(reach[d], way[d], y[d]); }

  FN void turn(const V* slope, const V* nudged) {
    V next[DC], largest = all(real(0)), along = largest, length = largest, old_length = largest;
    STATES(d, DC) {
      next[d] = keep(reach[d] > 0, rough_ratio(nudged[d] - slope[d], reach[d]));
      largest = m_max(largest, m_abs(next[d]));
    }
    STATES(d, DC) {
      next[d] = keep(largest > 0, rough_ratio(next[d], largest));
      gather(along, next[d], way[d]), gather(length, next[d], next[d]), gather(old_length, way[d], way[d]);
      way[d] = next[d];
    }
    before = growth, growth = largest, cosine = rough_ratio(along, rough_sqrt(length * old_length));
  }

  FN M decays() const { return cosine < ALIGNED; }

  // Two turns make an oscillator's estimate free of its states' units.
  FN V longest_step() const {
    const V rate = rough_sqrt(growth) * rough_sqrt(before);
    const V step = rough_ratio(select(decays(), all(DECAYING), all(LASTING)), rate);
    return select((rate > 0) & (rate < INFINITE), step, all(INFINITE));
  }
};
