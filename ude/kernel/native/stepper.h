// The loop of a solve: steps, save times, stops and statuses, for W lanes at once.
// Time `s` is the distance from the start. The first DC of the D entries are the states; the
// others, if any, are their tangent. Nothing in one lane depends on the other lanes.
// With FOLDED, saves update a summary of that length. It starts after Y0's states and ends in YS.

constexpr bool DERIVATIVE = TANGENT || BACKWARD;
constexpr int ROW_COPIES = ROW > ROW_VALUES ? 2 : 1;
constexpr int JUMP = COPIES * NS + (MOVES && D > DC);  // With switches, the tangent of its time follows.

template <class T = real> FN T* cell(const Launch& launch, int name, i64 group, i64 member) {
  const Table& table = launch.table[name];
  return static_cast<T*>(table.data) + group * table.group + member * table.member;
}

// Notes a trajectory's tier. A later one's kernel is then launched.
FN void hand_over(const Launch& launch, i64 group, i64 member, int tier) {
  *cell<int>(launch, DERIVATIVE ? OWN_TIER : TIER, group, member) = tier;
  if (tier > launch.tier && launch.wanted) launch.wanted[tier] = 1;
}

// Whether this tier's kernel has work to do on a trajectory.
FN bool is_due(const Launch& launch, i64 group, i64 member) {
  if (launch.tier) return *cell<int>(launch, DERIVATIVE ? OWN_TIER : TIER, group, member) == launch.tier;
  const int tier = DERIVATIVE ? *cell<int>(launch, TIER, group, member) : 0;
  if (DERIVATIVE && leader()) hand_over(launch, group, member, tier);
  return !tier;
}

FN void clear(const Launch& launch, int name, i64 group, i64 member, i64 size) {
  real* values = cell(launch, name, group, member);
  NO_UNROLL for (i64 i = part(); i < size; i += G) values[i] = 0;
}

FN real distance(real time) { return LIBM(fabs)(time); }
FN bool succeeded(int status) { return status == OK || status == STOPPED; }

// All that changes as a solve goes on, but for the modes.
struct Progress {
  V s, h, y[D], slope[D];
  V last_error;   // its log2
  V base, count;  // with a fixed step: the last landing, and the steps since
  V next_save, next_stop;
  I save, stop, attempts, steps, evidence, status, fired;
  M active, restart;
  Sizes sizes;
#if SWITCHED
  Watch watch;
  V cut;    // the time at which the next step must end at the latest
  V delay;  // the tangent of the last act's time
  M pending, crossing, unstarted;
#endif
};

struct Stepper : Progress {
  V end, sign, dt, asked;
  Tolerances tolerances;
  I saves_wanted, events_wanted;  // A derivative goes only as far as a solve that failed did.
  Matrix scratch;
  i64 group, member[W];
  const real* save_times[W];
  real* saved[W];
#if FOLDED
  V summary[FOLDED];
#endif

  template <class T = real> FN T* mine(const Launch& launch, int name, int l) const {
    return cell<T>(launch, name, group, member[l]);
  }

  // The log's first axis is the event's, so that the rows that are never used cost no page.
  FN real* log_row(const Launch& launch, int l, i64 event) const {
    const i64 place = (event * launch.groups + group) * launch.members + member[l];
    return static_cast<real*>(launch.table[LOG].data) + place * (DC + 2);
  }

  FN void load_row(const Launch& launch, Weights& w, int l, i64 row) const {
    const real* from = mine(launch, ROWS, l) + row * ROW_COPIES * ROW_GIVEN;
    UNROLL for (int c = 0; c < ROW_COPIES; ++c) UNROLL for (int i = 0; i < ROW_GIVEN; ++i) {
      LANE(w.row[c * ROW_VALUES + i], l) = from[c * ROW_GIVEN + i];
    }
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
#elif SLOPES
    V rates[D];
    rhs(w, sign * next_save, values, rates, nullptr);
    STATES(d, D) rates[d] = keep(status == OK, rates[d]);
    values = rates;
#endif
    EACH(l, due) {
      const int index = LANE(save, l);
      real* out = saved[l] + i64(index) * NS;
      if (!BACKWARD && !FOLDED) write_states(out, l, values + D - DC);
      LANE(next_save, l) = time_of(save_times[l], index + 1, launch.saves);
    }
    save += ones(due);
  }

  FN M at_stop() const { return (next_stop <= s) & (s < end); }

  FN void pass_stop(const Launch& launch, Weights& w, M due) {
    EACH(l, due) {
      load_row(launch, w, l, LANE(stop, l) + 1);
      LANE(next_stop, l) = time_of(mine(launch, STOPS, l), LANE(stop, l) + 1, launch.stops);
    }
    stop += ones(due);
  }

  FN void cross_stops(const Launch& launch, Weights& w, M arrived) {
    for (M due; any(due = arrived & at_stop());) {
      EACH(l, due) UNROLL for (int c = 0; c < COPIES; ++c) {
        add_states(y + c * DC, l, mine(launch, JUMPS, l) + (i64(LANE(stop, l)) * COPIES + c) * NS);
      }
      pass_stop(launch, w, due);
      restart |= due;
    }
  }

  // The tier that takes over from a lane that has ended so, or 0.
  FN static int next_tier(const Launch& launch, int status) {
    if (status == STIFF && launch.methods == 1) return 0;
    const int tier = launch.tier + (status == STIFF ? 1 : launch.methods);
    return status < 0 && tier < launch.tiers ? tier : 0;
  }

  FN void finish(const Launch& launch, const Weights& w, M done) {
    active &= no(done);
    // After a stop, every later save holds the last state.
    if (EVENTS && !BACKWARD) for (M due; any(due = done & (status == STOPPED) & (next_save < INFINITE));) emit(launch, w, due, y);
    if (leader()) EACH(l, done) report(launch, l);
  }

  FN void report(const Launch& launch, int l) {
    const int why = LANE(status, l), tier = next_tier(launch, why);
    if (tier || !DERIVATIVE) hand_over(launch, group, member[l], tier ? tier : launch.tier);
    if (BACKWARD) return;
#if FOLDED
    STATES(i, FOLDED) saved[l][i] = LANE(summary[i], l);
#else
    // A tangent is zero where the solve has failed, and NaN where it alone has.
    const i64 reached = LANE(save, l), wanted = TANGENT ? LANE(saves_wanted, l) : launch.saves;
    NO_UNROLL for (i64 i = (reached < wanted ? reached : wanted) * NS; i < launch.saves * NS; ++i) {
      saved[l][i] = i < wanted * NS ? NOT_A_NUMBER : 0;
    }
#endif
    if (TANGENT && EVENTS) NO_UNROLL for (i64 i = LANE(fired, l); i < LANE(events_wanted, l); ++i) {
      STATES(d, DC + 2) log_row(launch, l, i)[d] = NOT_A_NUMBER;
    }
    if (TANGENT) return;
    *mine<int>(launch, STATUS, l) = why == SLIDES ? STEP_TOO_SMALL : why;
    *mine<int>(launch, STEPS, l) = LANE(steps, l), *mine<int>(launch, ATTEMPTS, l) = LANE(attempts, l);
    *mine<int>(launch, SAVED, l) = LANE(save, l), *mine<int>(launch, FIRED, l) = LANE(fired, l);
  }

  // How much of a solve its derivative needs.
  FN void read_wanted(const Launch& launch, int l) {
    int saves = *mine<int>(launch, SAVED, l), events = launch.table[LOG].data ? *mine<int>(launch, FIRED, l) : 0;
    if (BACKWARD && !succeeded(*mine<int>(launch, STATUS, l))) {
      // A loss that leaves out what failed gives it no cotangent, or NaN.
      const auto counts = [](const real* row, int length) {
        real size = 0;
        for (int i = 0; i < length; ++i) size += LIBM(fabs)(row[i]);
        return size > 0;
      };
      while (saves && !counts(saved[l] + i64(saves - 1) * NS, NS)) --saves;
      while (events && !counts(log_row(launch, l, events - 1), DC + 1)) --events;
    }
    LANE(saves_wanted, l) = saves, LANE(events_wanted, l) = events;
  }

  FN M has_enough(const Launch& launch) const {
    if (!DERIVATIVE) return M{};
    return (saves_wanted < all_int(int(launch.saves))) & (save >= saves_wanted) & (fired >= events_wanted);
  }

  // Starts the lanes in `fresh` on the trajectories that `member` names.
  FN void start(const Launch& launch, Weights& w, M fresh) {
    EACH(l, fresh) {
      const real *y0 = mine(launch, Y0, l), *control = mine(launch, CONTROL, l);
      UNROLL for (int c = 0; c < COPIES; ++c) read_states(y + c * DC, l, y0 + c * NS);
#if FOLDED
      STATES(i, FOLDED) LANE(summary[i], l) = y0[D + i];
#endif
      read_states(tolerances.atol, l, control + 3, 1);
      LANE(tolerances.rtol, l) = control[0];
      if (FIXED) LANE(dt, l) = control[1];
      if (D > DC) LANE(tolerances.tangent_rtol, l) = control[2];
      save_times[l] = mine(launch, SAVES, l), saved[l] = mine(launch, YS, l);
      LANE(end, l) = save_times[l][launch.saves - 1];
      LANE(next_save, l) = time_of(save_times[l], 0, launch.saves);
      if (HAS_STOPS) LANE(next_stop, l) = time_of(mine(launch, STOPS, l), 0, launch.stops);
      if (DERIVATIVE) read_wanted(launch, l);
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
    save = select(fresh, none, save), stop = select(fresh, none, stop), fired = select(fresh, none, fired);
    attempts = select(fresh, none, attempts), steps = select(fresh, none, steps);
    evidence = select(fresh, none, evidence);
    sizes.reset(fresh);
    active |= fresh, w.busy = fresh;
#if DELAYED
    begin_history(w, fresh, y);
#endif
    for (M due; any(due = fresh & (next_save <= 0));) emit(launch, w, due, y);
    const M moves = fresh & (end > 0) & no(has_enough(launch));
    V probe = all(real(0));
    STATES(d, DC) gather(probe, y[d], all(real(0)));
    M broken = fresh & no(summed(probe) == 0);
#if SWITCHED
    // The first act reads the modes, and the first step waits for it.
    GUARD(j) {
      watch.slack[j] = select(fresh, all(-INFINITE), watch.slack[j]);
      watch.due[j] = keep(old, watch.due[j]), watch.idle[j] = keep(old, watch.idle[j]);
    }
    MODE(j) w.held[j] = select(fresh, all(real(j < GUARDS ? 1 : j < 3 * GUARDS ? 0 : -1)), w.held[j]);
    cut = select(fresh, all(INFINITE), cut), delay = keep(old, delay);
    pending |= fresh, unstarted |= fresh, crossing &= old;
#else
    if (HAS_STOPS) cross_stops(launch, w, moves);
    broken |= moves & no(first_step(w, fresh));
    // A backward pass needs the first slope on its tape, so it takes that slope again.
    restart = BACKWARD ? restart | fresh : restart & old;
#endif
    status = select(fresh, select(broken, all_int(NOT_FINITE), all_int(OK)), status);
    finish(launch, w, broken | (fresh & no(moves)));
  }

  // Sets the first slope, and a step from the time scale that two slopes show. Neither the units
  // of time nor those of the state change the result. Returns whether the slope is finite.
  FN M first_step(const Weights& w, M fresh) {
    const V rtol = tolerances.rtol, *atol = tolerances.atol;
    V f[2][D], point[D], memo[MEMO + 1], scale[DC];
    V size = all(real(1)), rate = all(real(0)), bend = rate, probe = rate, trial = rate;
    STATES(d, D) point[d] = y[d];
    // A state that starts at zero would show a time scale of nothing, and waste steps. So each is
    // taken to be as many times its `atol` as the largest is. A wave's node starts at a rounding error.
    V largest = rate, rounding = rate;
    STATES(d, DC) largest = at_least(largest, rough_ratio(m_abs(y[d]), atol[d])), rounding = at_least(rounding, m_abs(y[d]));
    largest = at_most(highest(largest), all(1 / EPS / EPS)), rounding = EPS * highest(rounding);
    // One loop serves both slopes, since each call of the model is a copy of it.
    NO_UNROLL for (int i = 0; i < 2; ++i) {
      rhs(w, sign * trial, point, f[1], memo);
      if (i == 1) break;
      STATES(d, D) f[0][d] = f[1][d];
      STATES(d, DC) {
        scale[d] = m_fma(rtol, at_least(m_abs(y[d]), largest * atol[d]), FOLLOWS ? atol[d] + rounding : atol[d]);
        size = at_least(size, rough_ratio(m_abs(y[d]), scale[d]));
        rate = at_least(rate, rough_ratio(m_abs(f[0][d]), scale[d]));
        gather(probe, f[0][d], all(real(0)));
      }
      size = highest(size);
      rate = at_most(rough_ratio(highest(rate), size), all(1 / TINY / 1024));
      trial = select(rate > 0, at_most(rough_ratio(all(real(0.01)), rate), real(1e-3) * end), real(1e-6) * end);
      STATES(d, D) point[d] = m_fma(sign * trial, f[0][d], y[d]);
    }
    STATES(d, DC) bend = at_least(bend, rough_ratio(m_abs(f[1][d] - f[0][d]), scale[d]));
    rate = at_least(rate, rough_ratio(rough_sqrt(rough_ratio(highest(bend), size)), rough_sqrt(trial)));
    const V step = rough_ratio(rough_exp2(rough_log2(size) * real(-1.0 / ERROR_ORDER)), rate);
    h = select(fresh, at_least(at_most(100 * trial, step), real(1e-3) * trial), h);
    STATES(d, D) slope[d] = select(fresh, f[0][d], slope[d]);
    return summed(probe) == 0;
  }

#if SWITCHED
  FN M land(const Launch&, const Weights&, Step&, Arc&, const V* scale, M accepted, V limit, V& to, V& share);
  FN void act_on(const Launch&, Weights&, M due, Record);
  FN M must_act() const { return HAS_STOPS ? pending | at_stop() : pending; }
#endif

  // One turn in every active lane: a step is attempted, and with switches one act may follow.
  // Returns whether there is anything to undo.
  FN bool advance(const Launch& launch, Weights& w, Record record) {
    bool moved = false;
    w.busy = active;
#if SWITCHED
    if (BACKWARD) {
      record[KIND] = record[ACTED] = all(SKIPPED);
      MODE(j) record[MODES + j * G + part()] = w.held[j];
    }
    const M steps = active & no(must_act());
    if (!FIXED && any(steps & unstarted)) first_step(w, steps & unstarted);
    unstarted &= no(steps), crossing &= no(steps);
    if (any(steps)) moved = attempt(launch, w, steps, record);
    attempts += ones(active & no(steps) & pending);
    const M acts = active & (status == OK) & must_act();
    if (any(acts)) act_on(launch, w, acts, record), moved = true;
    const M arrived = (s >= end) & no(pending);
#else
    moved = attempt(launch, w, active, record);
    const M arrived = s >= end;
#endif
    const M tired = attempts >= all_int(int(launch.max_steps)), enough = arrived | has_enough(launch);
    const M done = active & (enough | tired | (status != OK));
    if (any(done)) {
      status = select(done & no(enough) & (status == OK), all_int(STEP_LIMIT), status);
      finish(launch, w, done);
    }
    return moved;
  }

  // Attempts one step in the lanes `trying`. Returns whether any was accepted.
  FN bool attempt(const Launch& launch, Weights& w, M trying, Record record) {
    V limit = HAS_STOPS ? at_most(end, next_stop) : end;
    if (!INTERPOLATES) limit = at_most(limit, next_save);
#if DELAYED
    h = at_most(h, shortest_lag(w));
#endif
    V to = FIXED ? m_fma(count + 1, dt, base) : s + h;
    if (NOISY_CELLS) to = (m_floor(s / dt + at_most(4 * EPS * (s / dt), all(real(0.25)))) + 1) * dt;
    M lands = FIXED ? to >= limit * (1 - 4 * EPS) : m_fma(h, all(real(1.01)), s) >= limit;
    to = select(lands, limit, to);
#if SWITCHED
    lands |= cut < to, to = at_most(to, cut), asked = h;
#endif
    // The step is the difference of two stored times, so that rounding does not build up.
    const V size = keep(trying, to - s);
#if DELAYED
    focus(w, s, s + size);
#endif
#if PROJECTS
    if (any(restart & trying)) {
      V moved[D];
      consistent(w, sign * s, y, moved, nullptr);
      STATES(d, D) y[d] = select(restart & trying, moved[d], y[d]);
    }
#endif
    Step step;
    step.take(w, {sign * s, sign * size, M(restart & trying)}, y, slope, record + HEADING, scratch);

    V scale[D] = {}, probe = all(real(0));
    STATES(d, DC) gather(probe, m_abs(step.y1[d]) + m_abs(step.error[d]), all(real(0)));
    const M finite = summed(probe) == 0;
    M accepted = trying & finite, stuck;
    if (FIXED) {
      accepted &= to > s;
      stuck = no(accepted);
    } else {
      const V error = sizes.judge(tolerances, y, step, accepted, s, sign * size, next_save, end, scale);
      accepted &= error <= 1;
      adapt(select(finite, error, all(INFINITE)), size, trying, accepted, lands);
      stuck = no(h > m_fma(s, all(2 * EPS), all(TINY)));
      if (FOLLOWS) h = select(trying & sizes.tests_next() & (h > SHORTER * BRIEF * EPS * to), h * real(1.0 / SHORTER), h);
    }
    attempts += ones(trying);

    const V full = to;
    Arc arc;
    arc.s = s, arc.to = to, arc.size = size, arc.sign = sign, arc.y = y;
    arc.terms.place(scratch + S * D);
#if SWITCHED
    V share;
    if (any(accepted)) {
      step.interpolant(sign * size, arc.terms);
      accepted &= no(land(launch, w, step, arc, scale, accepted, limit, to, share));
      lands |= pending;
    }
#endif
#if DELAYED
    const M forgets = accepted & (steps + 1 >= all_int(int(launch.history)));
    status = select(forgets, all_int(next_tier(launch, SLIDES) ? SLIDES : STEP_LIMIT), status);
    accepted &= no(forgets);
    if (!SWITCHED) step.interpolant(sign * size, arc.terms);
    const auto term = [&](int p, int d) { return p > DENSE_ORDER ? all(real(0)) : p ? arc.terms[p - 1][d] : y[d]; };
    remember(w, accepted, steps + 1, s, to, 1 / size, term);
#endif
    const bool moved = any(accepted);
    if (moved) {
      if (BACKWARD) {
        record[FROM] = s, record[TO] = full;
        record[KIND] = keep(accepted, select(restart, all(RESTARTED), all(CONTINUED)));
#if SWITCHED
        record[REACHED] = to, record[SHARE] = select(pending, share, all(real(2)));
#endif
      }
      emit_due(launch, w, step, arc, accepted, to);
#if WATCHES
      if (launch.watches) {
        const V worth = at_least(all(real(STEPS_LEFT)), TIMES_SPENT * to_real(attempts));
        const M slow = accepted & (end - to > worth * size);
        if (any(slow)) {
          const I change = select(step.pinned(scale), all_int(1), -ones(evidence > 0));
          evidence += select(slow, change, all_int(0));
          status = select(slow & (evidence >= EVIDENCE), all_int(STIFF), status);
        }
      }
#endif
      if (FIXED) base = select(accepted & lands, to, base), count = select(accepted, keep(no(lands), count + 1), count);
      s = select(accepted, to, s), steps += ones(accepted);
      STATES(d, D) y[d] = select(accepted, step.y1[d], y[d]);
      if (REUSES_SLOPE) STATES(d, D) slope[d] = select(accepted, step.last_slope(d), slope[d]);
      restart &= no(accepted);
      if (HAS_STOPS && !SWITCHED) cross_stops(launch, w, accepted);
    }
    stuck &= trying & (s < end);
    if (any(stuck)) status = select(stuck, select(finite, all_int(STEP_TOO_SMALL), all_int(NOT_FINITE)), status);
    return moved;
  }

  // The PI controller, in logarithms.
  FN void adapt(V squared_error, V size, M trying, M accepted, M lands) {
    constexpr real safety = -0.152, shrink = -2.32, grow = 3.32;  // 0.9, 0.2 and 10
    const V error = real(0.5) * rough_log2(squared_error);
    const V retry = m_fma(all(real(-1.0 / ERROR_ORDER)), error, all(safety));
    // The PI controller is slow to leave a step that is far too short, as the first ones often are.
    const V smooth = m_fma(all(-PRESENT), error, m_fma(all(PAST), last_error, all(safety)));
    const V onward = at_least(smooth, retry - real(0.9));
    const V change = at_most(at_least(select(accepted, onward, retry), all(shrink)), all(grow));
    // Rounding can make a step longer than was asked, and a retry must still shrink.
    V next = select(accepted, size, at_most(size, h)) * rough_exp2(change);
    // A step that was cut short to land says little about the next one.
    next = select(accepted & lands & (size < h), at_least(next, h), next);
    h = SWITCHED ? select(trying, next, h) : next;
    last_error = select(accepted, at_least(error, all(real(-13))), last_error);
  }

  // The saves up to `to`, where the state is `step.y1`.
  FN void emit_due(const Launch& launch, const Weights& w, const Step& step, Arc& arc, M accepted, V to) {
    M due = accepted & (next_save <= to);
    if (!any(due)) return;
    const bool inside = !BACKWARD && INTERPOLATES && any(due & (next_save < to));
    if (inside && !SWITCHED && !DELAYED) step.interpolant(sign * arc.size, arc.terms);
    do {
      V values[D];
      const V theta = (next_save - s) / arc.size;
      STATES(d, D) values[d] = inside ? select(next_save < to, arc.at(d, theta), step.y1[d]) : step.y1[d];
      emit(launch, w, due, values);
    } while (any(due = accepted & (next_save <= to)));
  }
};
