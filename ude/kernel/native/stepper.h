// The loop of a solve: error control, save times, stops and statuses, for W lanes at once.
// Time `s` is the distance from the start. The first DC of the D states control the step; the
// others, if any, are their tangents. Nothing in one lane depends on the other lanes.
// With FOLDED, saves update a summary of that length. It starts after Y0's states and ends in YS.

template <class T = real> FN T* cell(const Launch& launch, int name, i64 group, i64 member) {
  const Table& table = launch.table[name];
  return static_cast<T*>(table.data) + group * table.group + member * table.member;
}

// Whether this kernel, in this pass, has work to do on a trajectory.
FN bool is_due(const Launch& launch, i64 group, i64 member) {
  if (!TANGENT && !BACKWARD) return !launch.pass || *cell<int>(launch, STATUS, group, member) == STIFF;
  const int stiff = *cell<int>(launch, WAS_STIFF, group, member);
  if (*cell<int>(launch, STATUS, group, member) != OK) return false;
  if (stiff > launch.pass && launch.left_over) *launch.left_over = 1;
  return stiff == launch.pass;
}

FN void clear(const Launch& launch, int name, i64 group, i64 member, i64 size) {
  real* values = cell(launch, name, group, member);
  if (leader()) NO_UNROLL for (i64 i = 0; i < size; ++i) values[i] = 0;
}

FN real distance(real time) { return LIBM(fabs)(time); }

// All that changes as a solve goes on. It is what a checkpoint holds.
struct Progress {
  V s, h, y[D], slope[D];
  V last_error;   // its log2
  V base, count;  // with a fixed step: the last landing, and the steps since
  V next_save, next_stop;
  I save, stop, attempts, steps, evidence, status;
  M active, restart;
};

struct Stepper : Progress {
  V end, sign, rtol, atol[DC];
  V dt;  // the fixed step, or else the longest one while states rest
  i64 group, member[W];
  const real* save_times[W];
  real* saved[W];
#if FOLDED
  V summary[FOLDED];
#endif

  template <class T = real> FN T* mine(const Launch& launch, int name, int l) const {
    return cell<T>(launch, name, group, member[l]);
  }

  FN void load_row(const Launch& launch, Weights& w, int l, i64 row) const {
    const real* from = mine(launch, ROWS, l) + row * ROW;
    UNROLL for (int i = 0; i < ROW; ++i) LANE(w.row[i], l) = from[i];
  }

  FN static real time_of(const real* times, int index, int length) {
    return index < length ? distance(times[index]) : INFINITE;
  }

  // Writes the next save of each lane in `due`.
  FN void emit(const Launch& launch, const Weights& w, M due, const V* values) {
#if FOLDED
    V before[D + FOLDED], after[FOLDED];
    STATES(d, D) before[d] = values[d];
    STATES(i, FOLDED) before[D + i] = summary[i];
    fold(w, sign * next_save, before, after, nullptr);
    STATES(i, FOLDED) summary[i] = select(due, after[i], summary[i]);
#endif
    EACH(l, due) {
      const int index = LANE(save, l);
      real* out = saved[l] + i64(index) * DC;
      if (!BACKWARD && !FOLDED && leader()) STATES(d, DC) out[d] = LANE(values[D - DC + d], l);
      LANE(next_save, l) = time_of(save_times[l], index + 1, launch.saves);
    }
    save += ones(due);
  }

  FN void cross_stops(const Launch& launch, Weights& w, M arrived) {
    for (M due; any(due = arrived & (next_stop <= s));) {
      EACH(l, due) {
        const i64 index = LANE(stop, l);
        const real* jump = mine(launch, JUMPS, l) + index * D;
        STATES(d, D) LANE(y[d], l) += jump[d];
        load_row(launch, w, l, index + 1);
        LANE(next_stop, l) = time_of(mine(launch, STOPS, l), index + 1, launch.stops);
      }
      stop += ones(due);
      restart |= due;
    }
  }

  FN void finish(const Launch& launch, M done) {
    active &= no(done);
    if (!BACKWARD && leader()) EACH(l, done) {
#if FOLDED
      STATES(i, FOLDED) saved[l][i] = LANE(summary[i], l);
#else
      const i64 reached = LANE(save, l);
      NO_UNROLL for (i64 i = reached * DC; i < launch.saves * DC; ++i) saved[l][i] = NOT_A_NUMBER;
#endif
      if (!TANGENT) {
        *mine<int>(launch, STATUS, l) = LANE(status, l);
        *mine<int>(launch, STEPS, l) = LANE(steps, l);
        *mine<int>(launch, ATTEMPTS, l) = LANE(attempts, l);
        *mine<int>(launch, WAS_STIFF, l) = launch.pass;
        if (LANE(status, l) == STIFF && launch.left_over) *launch.left_over = 1;
      }
    }
  }

  // Starts the lanes in `fresh` on the trajectories that `member` names. Unless they are `NEW`, the
  // limit for states at rest is known, and a GPU is spared the registers that finding it takes.
  template <bool NEW = true> FN void start(const Launch& launch, Weights& w, M fresh) {
    EACH(l, fresh) {
      const real *y0 = mine(launch, Y0, l), *control = mine(launch, CONTROL, l);
      STATES(d, D) LANE(y[d], l) = y0[d];
#if FOLDED
      STATES(i, FOLDED) LANE(summary[i], l) = y0[D + i];
#endif
      STATES(d, DC) LANE(atol[d], l) = control[2 + d];
      LANE(rtol, l) = control[0];
      if (FIXED) LANE(dt, l) = control[1];
      save_times[l] = mine(launch, SAVES, l), saved[l] = mine(launch, YS, l);
      LANE(end, l) = save_times[l][launch.saves - 1];
      LANE(next_save, l) = time_of(save_times[l], 0, launch.saves);
      if (HAS_STOPS) LANE(next_stop, l) = time_of(mine(launch, STOPS, l), 0, launch.stops);
      w.load_own(l, mine(launch, OWN, l));
      load_row(launch, w, l, 0);
    }
    const V one = all(real(1));
    const M old = no(fresh);
    sign = select(fresh, select(end < 0, -one, one), sign);
    end = m_abs(end);
    s = keep(old, s), base = keep(old, base), count = keep(old, count);
    last_error = keep(old, last_error);
    const I none = all_int(0);
    save = select(fresh, none, save), stop = select(fresh, none, stop);
    attempts = select(fresh, none, attempts), steps = select(fresh, none, steps);
    evidence = select(fresh, none, evidence);
    active |= fresh;
    for (M due; any(due = fresh & (next_save <= 0));) emit(launch, w, due, y);
    if (HAS_STOPS) cross_stops(launch, w, fresh & (end > 0));
    M stiff = {};
    const M broken = fresh & no(first_step<NEW>(launch, w, fresh, stiff));
    const I outcome = select(broken, all_int(NOT_FINITE), select(stiff, all_int(STIFF), all_int(OK)));
    status = select(fresh, outcome, status);
    // A backward pass needs the first slope on its tape, so it takes that slope again.
    restart = BACKWARD ? restart | fresh : restart & old;
    finish(launch, broken | stiff | (fresh & no(end > 0)));
  }

  // Sets the first slope, and a step from the time scale that two slopes show. Neither the units
  // of time nor those of the state change the result. Returns whether the start is finite.
  template <bool NEW> FN M first_step(const Launch& launch, const Weights& w, M fresh, M& stiff) {
    V f[2][D], point[D], memo[MEMO + 1], scale[DC];
    V size = all(real(1)), rate = all(real(0)), bend = rate, probe = rate, state_probe = rate, trial = rate;
    STATES(d, D) point[d] = y[d];
    // A state that starts at zero would show a time scale of nothing, and waste steps. So each is
    // taken to be as many times its `atol` as the largest is.
    V largest = rate;
    STATES(d, DC) largest = at_least(largest, rough_ratio(m_abs(y[d]), atol[d]));
    largest = at_most(largest, all(1 / EPS / EPS));
    Probe rest;
    // One loop serves every purpose, since each call of the model is a copy of it.
    NO_UNROLL for (int i = 0; i < 2 + PROBES; ++i) {
      rhs(w, i == 1 ? sign * trial : all(real(0)), point, f[1], memo);
      if (i == 1) {
        STATES(d, DC) bend = at_least(bend, rough_ratio(m_abs(f[1][d] - f[0][d]), scale[d]));
        if (!MINDS_REST || !NEW || !any(fresh & rest.begin(y, f[0], f[1], trial, rtol, atol))) break;
      }
      if (i > 1) rest.turn(f[0], f[1]);
      if (i > 0) {
        rest.nudge(y, point);
        continue;
      }
      STATES(d, D) f[0][d] = f[1][d];
      STATES(d, DC) {
        scale[d] = m_fma(rtol, at_least(m_abs(y[d]), largest * atol[d]), atol[d]);
        size = at_least(size, rough_ratio(m_abs(y[d]), scale[d]));
        rate = at_least(rate, rough_ratio(m_abs(f[0][d]), scale[d]));
        gather(probe, f[0][d], all(real(0)));
        gather(state_probe, y[d], all(real(0)));
      }
      rate = at_most(rough_ratio(rate, size), all(1 / TINY / 1024));
      trial = select(rate > 0, at_most(rough_ratio(all(real(0.01)), rate), real(1e-3) * end), real(1e-6) * end);
      STATES(d, D) point[d] = m_fma(sign * trial, f[0][d], y[d]);
    }
    rate = at_least(rate, rough_ratio(rough_sqrt(rough_ratio(bend, size)), rough_sqrt(trial)));
    const V step = rough_ratio(rough_exp2(rough_log2(size) * real(-1.0 / ERROR_ORDER)), rate);
    h = select(fresh, at_least(at_most(100 * trial, step), real(1e-3) * trial), h);
#if MINDS_REST
    const V longest = rest.longest_step();
    if (WATCHES && launch.stiff_kernel) stiff = fresh & rest.decays() & (end > real(STEPS_LEFT) * longest);
    const M affordable = end < real(0.5) * real(launch.max_steps) * longest;
    if (NEW) dt = select(fresh, select(affordable, longest, all(INFINITE)), dt);
    h = select(fresh, at_most(h, EARLY * dt), h);
#endif
    STATES(d, D) slope[d] = select(fresh, f[0][d], slope[d]);
    return (state_probe == 0) & ((probe == 0) | no(end > 0));
  }

  // Attempts one step in every active lane. Returns whether any was accepted.
  FN bool attempt(const Launch& launch, Weights& w, Record record) {
    V limit = HAS_STOPS ? at_most(end, next_stop) : end;
    if (!DENSE_ORDER) limit = at_most(limit, next_save);
    V to = FIXED ? m_fma(count + 1, dt, base) : s + h;
    const M lands = FIXED ? to >= limit * (1 - 4 * EPS) : m_fma(h, all(real(1.01)), s) >= limit;
    to = select(lands, limit, to);
    // The step is the difference of two stored times, so that rounding does not build up.
    const V size = keep(active, to - s);
    Step step;
    step.take(w, {sign * s, sign * size, M(restart & active)}, y, slope, record + HEADING);

    V scale[DC], probe = all(real(0)), norm = probe;
    STATES(d, DC) {
      scale[d] = m_fma(rtol, at_least(m_abs(y[d]), m_abs(step.y1[d])), atol[d]);
      const V error = rough_ratio(step.error[d], scale[d]);
      gather(norm, error, error);
      gather(probe, m_abs(step.y1[d]) + m_abs(step.error[d]), all(real(0)));
    }
    const M finite = probe == 0;
    M accepted = active & finite, stuck;
    if (FIXED) {
      accepted &= to > s;
      stuck = no(accepted);
      base = select(accepted & lands, to, base);
      count = select(accepted, keep(no(lands), count + 1), count);
    } else {
      accepted &= norm <= real(DC);
      adapt(select(finite, norm * (real(1) / DC), all(INFINITE)), size, accepted, lands);
      if (MINDS_REST && any(active & (dt < INFINITE))) {
        M still = {};
        STATES(d, DC) still |= m_abs(step.y1[d] - y[d]) <= STILL * size_of(y[d], rtol, atol[d]);
        h = select(still, at_most(h, at_most(dt, EARLY * dt + RAMP * to)), h);
      }
      stuck = no(h > m_fma(s, all(2 * EPS), all(TINY)));
    }
    attempts += ones(active), steps += ones(accepted);

    const bool moved = any(accepted);
    if (moved) {
      if (BACKWARD) {
        record[FROM] = s, record[TO] = to;
        record[KIND] = keep(accepted, select(restart, all(RESTARTED), all(CONTINUED)));
      }
      if (!BACKWARD || !DENSE_ORDER) emit_due(launch, w, step, accepted, to, size);
#if WATCHES
      if (launch.stiff_kernel) {
        const V worth = at_least(all(real(STEPS_LEFT)), TIMES_SPENT * to_real(attempts));
        M slow = accepted & (end - to > worth * size);
        // A long sweep only glances now and then, until it sees something.
        if (FOLDED) slow &= (evidence > 0) | ((attempts & all_int(GLANCE - 1)) == 1);
        if (any(slow)) {
          const I change = select(step.pinned(scale), all_int(1), -ones(evidence > 0));
          evidence += select(slow, change, all_int(0));
        }
      }
#endif
      s = select(accepted, to, s);
      STATES(d, D) y[d] = select(accepted, step.y1[d], y[d]);
      if (REUSES_SLOPE) STATES(d, D) slope[d] = select(accepted, step.last_slope()[d], slope[d]);
      restart &= no(accepted);
      if (HAS_STOPS) cross_stops(launch, w, accepted & (s < end));
    }

    const M arrived = s >= end, tired = attempts >= all_int(int(launch.max_steps));
    const M stiff = WATCHES ? evidence >= EVIDENCE : M{}, done = active & (arrived | stuck | tired | stiff);
    if (any(done)) {
      I why = select(finite, all_int(STEP_TOO_SMALL), all_int(NOT_FINITE));
      why = select(stiff, all_int(STIFF), select(stuck, why, all_int(STEP_LIMIT)));
      status = select(done & no(arrived), why, status);
      finish(launch, done);
    }
    return moved;
  }

  // The PI controller, in logarithms.
  FN void adapt(V squared_error, V size, M accepted, M lands) {
    constexpr real safety = -0.152, shrink = -2.32, grow = 3.32;  // 0.9, 0.2 and 10
    const V error = real(0.5) * rough_log2(squared_error);
    const V retry = m_fma(all(real(-1.0 / ERROR_ORDER)), error, all(safety));
    // The PI controller is slow to leave a step that is far too short, as the first ones often are.
    const V smooth = m_fma(all(-PRESENT), error, m_fma(all(PAST), last_error, all(safety)));
    const V onward = at_least(smooth, retry - real(0.9));
    const V change = at_most(at_least(select(accepted, onward, retry), all(shrink)), all(grow));
    // Rounding can make a step longer than was asked, and a retry must still shrink.
    const V next = select(accepted, size, at_most(size, h)) * rough_exp2(change);
    // A step that was cut short to land says little about the next one.
    h = select(accepted & lands & (size < h), at_least(next, h), next);
    last_error = select(accepted, at_least(error, all(real(-13))), last_error);
  }

  FN void emit_due(const Launch& launch, const Weights& w, const Step& step, M accepted, V to, V size) {
    M due = accepted & (next_save <= to);
    if (!any(due)) return;
#if DENSE_ORDER
    V terms[DENSE_ORDER][D], values[D];
    const bool inside = any(due & (next_save < to));
    if (inside) step.interpolant(sign * size, terms);
#endif
    do {
#if DENSE_ORDER
      const V theta = (next_save - s) / size;
      STATES(d, D) {
        values[d] = step.y1[d];
        if (!inside) continue;
        V sum = terms[DENSE_ORDER - 1][d];
        UNROLL for (int p = DENSE_ORDER - 2; p >= 0; --p) sum = m_fma(sum, theta, terms[p][d]);
        values[d] = select(next_save < to, m_fma(sum, theta, y[d]), step.y1[d]);
      }
      emit(launch, w, due, values);
#else
      emit(launch, w, due, step.y1);
#endif
    } while (any(due = accepted & (next_save <= to)));
  }
};
