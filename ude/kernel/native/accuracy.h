// The error test of a step, on the states and on their tangent. See control.py.

struct Tolerances {
  V rtol, tangent_rtol, atol[DC];
};

// Entries from this one on are judged against their own size.
constexpr int FIRST_SIZED = FOLLOWS ? 0 : DC, SIZED = D - FIRST_SIZED;

struct Sizes {
  V peak[SIZED + 1];
  I noisy, blurred, age;

  FN void reset(M fresh) {
    STATES(i, SIZED) peak[i] = keep(no(fresh), peak[i]);
    noisy = select(fresh, all_int(0), noisy), blurred = select(fresh, all_int(0), blurred);
    age = select(fresh, all_int(0), age);
  }

  FN void note(const V* y) { STATES(i, SIZED) peak[i] = at_least(peak[i], m_abs(y[FIRST_SIZED + i])); }

  // The larger of the mean squares of the states' errors and of the tangent's. A tangent that is
  // already lost is left out.
  FN static V norm(const V* error, const V* scale, const V* y) {
    V sums[2] = {all(real(0)), all(real(0))};
    STATES(d, D) {
      V ratio = rough_ratio(error[d], scale[d]);
      if (d >= DC) ratio = keep(m_abs(y[d]) < INFINITE, select(ratio == ratio, ratio, all(INFINITE)));
      if (d < DC) gather(sums[0], ratio, ratio);
      else gather(sums[1], ratio, ratio);
    }
    return (D > DC ? at_least(summed(sums[0]), summed(sums[1])) : summed(sums[0])) * (real(1) / NS);
  }

  // Whether the next step is the short one that tests for noise.
  FN M tests_next() const { return FOLLOWS ? age >= PATIENCE : M{}; }

  // The squared error of a step from `s`, in tolerances. `span` is the whole solve's.
  FN V judge(const Tolerances& t, const V* y, const Step& step, M active, V s, V h, V horizon, V span, V* scale) {
    V floor[DC], reach = all(real(0));
    note(y);
    STATES(d, DC) {
      const V size = at_least(m_abs(y[d]), m_abs(step.y1[d]));
      floor[d] = FOLLOWS ? m_fma(all(UNIT_ATOL), at_most(at_least(peak[d], size), all(real(1))), all(TINY)) : t.atol[d];
      scale[d] = m_fma(t.rtol, size, floor[d]);
    }
    if constexpr (D > DC) {
      // A tangent that is small beside the largest needs no finer test than its state gets.
      const V* top = peak + DC - FIRST_SIZED;
      STATES(d, DC) reach = at_least(reach, rough_ratio(top[d], at_least(scale[d], t.atol[d])));
      reach = highest(reach);
      STATES(d, DC) {
        const V size = at_least(at_least(top[d], m_abs(step.y1[DC + d])), reach * floor[d]);
        scale[DC + d] = m_fma(t.tangent_rtol, size, all(TINY));
      }
    }
    V error = norm(step.error, scale, y);
    if (!SIZED) return error;
    const V size = m_abs(h), brief = BRIEF * EPS * at_least(s, EPS * span);
    const M hard = active & no(error <= 1), crawls = active & (size < at_least(CRAWL * span, 4 * brief));
    if (FOLLOWS) age += ones(active);
    const M listens = active & (age >= PATIENCE), tests = active & (age > PATIENCE);
    if (!any(hard | crawls | listens)) return error;

    const V ahead = at_most(all(AHEAD), real(0.01) * (D > DC ? t.tangent_rtol : t.rtol)) * rough_ratio(horizon, size);
    M rough = {}, blurs = {}, hums = {};
    V roundings[COPIES] = {};  // of the largest state, and of the largest tangent
    if (FOLLOWS) UNROLL for (int c = 0; c < COPIES; ++c) {
      STATES(d, DC) roundings[c] = at_least(roundings[c], m_abs(y[c * DC + d]));
      roundings[c] = ROUNDINGS * EPS * highest(roundings[c]);
    }
    const V shorter = select(tests, all(real(SHORTER)), all(real(1)));
    STATES(i, SIZED) {
      const int d = FIRST_SIZED + i;
      const V change = m_abs(step.y1[d] - y[d]), miss = m_abs(step.error[d]);
      const V most = d < DC ? t.atol[d % DC] : all(INFINITE);
      const M quickens = m_abs(step.last_change(d, h)) >= real(0.999) * change;
      V extra = keep(quickens, ahead * at_least(m_abs(step.y1[d]) - peak[i], all(real(0))));
      if (d < DC) {
        const V share = rough_ratio(size, s), power = rough_ratio(step.first_change(d, h), share * y[d]);
        const V later = rough_ratio(step.last_change(d, h) * (1 + share), share * step.y1[d]);
        const M steady = (power > STEEP) & (m_abs(later - power) < real(0.5) * share * power);
        const V gain = at_most((power - STEEP) * rough_log2(rough_ratio(span, s + size)), all(real(100)));
        extra += keep(steady, t.rtol * m_abs(step.y1[d]) * rough_exp2(gain));
      }
      extra = select(size <= brief, most, at_most(extra, most));
      scale[d] += keep(hard & (extra == extra), extra);
      if (FOLLOWS) {
        const V rounding = d < DC ? roundings[0] : roundings[COPIES - 1];
        blurs |= (miss > scale[d]) & (miss < rounding) & (miss > real(0.01) * peak[i]);
        if (d < DC) {
          const V least = keep((hard | listens) & (blurred >= NOISY), rounding);
          scale[d] = at_least(scale[d], at_most(least, all(UNIT_ATOL))), peak[i] = at_least(peak[i], least * (1 / UNIT_ATOL));
        }
        hums |= (scale[d] < rounding) & (size > brief) & (shorter * miss > real(0.05) * scale[d]) &
                (shorter * miss > at_most(100 * t.rtol, all(real(0.01))) * change);
      }
      const M noise = crawls & (miss > real(0.01) * change);
      const M binds = noise & (miss <= scale[d]) & ((miss > real(0.01) * scale[d]) | (size <= brief));
      const V total = at_most(miss * rough_ratio(span, size), most);
      const V raised = rough_ratio(total, d < DC ? all(UNIT_ATOL) : t.tangent_rtol);
      peak[i] = select(binds & (noisy >= NOISY) & (raised < INFINITE), at_least(peak[i], raised), peak[i]);
      rough |= binds;
    }
    rough = anywhere(rough);
    noisy = select(rough & (noisy >= NOISY), all_int(0), noisy + ones(rough));
    if (FOLLOWS) {
      hums = anywhere(hums);
      blurred = select(tests & hums, all_int(NOISY), blurred + ones(hard & anywhere(blurs)));
      age = select(tests | (listens & no(hums)), all_int(0), age);
    }
    V misses[D];
    STATES(d, D) misses[d] = d < DC ? step.error[d] : keep(size > brief, step.error[d]);
    return select(hard, norm(misses, scale, y), error);
  }
};
