// How the stepper lands on a root, and acts there. See instants.py.

// A method whose interpolant is rough takes the step again, until the root is this near its end.
constexpr bool RETAKES = !INTERPOLATES || GUIDES;
constexpr real NEAR = ERROR_ORDER > 5 ? 1e-4 : 1e-2;

// What `act` takes and gives.
enum { WAY = DC, CLOCK, CROSSES, JUMP_IN, ROW_IN = JUMP_IN + DC, WATCH_IN = ROW_IN + ROW_VALUES };
enum { OUTCOME = DC, FACTS, EVENT = FACTS + 2 * DC + 2, WATCH_OUT, MODES_OUT = WATCH_OUT + 3 * GUARDS };

// Ends the step at its first root: `to` and the step's end state become the root's. Returns the
// lanes that must take it again.
FN M Stepper::land(const Launch& launch, const Weights& w, Step& step, Arc& arc, const V* scale,
                   M accepted, V limit, V& to, V& share) {
  const V size = arc.size, ulp = EPS * at_least(to, EPS * end);
  const V gap = LAYERED ? at_least(ulp / size, real(0.1) * tolerances.rtol) : ulp / size;
  Search search;
  search.run(w, arc, scale, watch, accepted, gap);
  const M roomy = size > 1000 * ulp, coarse = FIXED ? M{} : search.coarse & roomy;
  const M early = RETAKES ? search.found & roomy & no(coarse) & (search.share < 1 - NEAR - 16 * ulp / size) : M{};
  const M again = coarse | early, kept = accepted & no(again), found = search.found & kept;
  const V beyond = select(search.share < real(0.99), all(real(1.003)), all(1 + real(0.3) * NEAR));
  cut = select(early, s + m_fma(beyond * search.share, size, 4 * ulp), select(accepted, all(INFINITE), cut));
  if (!FIXED) {
    const V most = select(coarse, size, at_least(size, asked)) * select(roomy, search.growth, at_least(search.growth, all(real(2))));
    h = select(accepted, at_most(h, most), h);
  }
  GUARD(j) {
    watch.slack[j] = select(kept, search.watch.slack[j], watch.slack[j]);
    watch.due[j] = select(kept, search.watch.due[j], watch.due[j]);
    watch.idle[j] = select(kept, search.watch.idle[j], watch.idle[j]);
  }
  pending |= found;
  delay = keep(no(kept), delay);
  share = select(found, search.share, all(real(1)));
  if (!any(found)) return again;
  STATES(d, D) step.y1[d] = select(found, arc.at(d, share), step.y1[d]);
  // A root within rounding of a landing, or of a save, is at that time.
  const V root = arc.time(share), near = at_most(m_fma(all(real(8)), ulp, root), to);
  V time = select((to == limit) & (near >= to), to, root);
  EACH(l, found) {
    for (int i = LANE(save, l); time_of(save_times[l], i, launch.saves) <= LANE(near, l); ++i) {
      if (distance(save_times[l][i]) > LANE(time, l)) LANE(time, l) = distance(save_times[l][i]);
    }
  }
  to = select(found, time, to);
  return again;
}

// One act in each lane of `due`: a stop is crossed, or else what is pending is done. Stops that
// share a time act as one, so what is pending waits for the last of them.
FN void Stepper::act_on(const Launch& launch, Weights& w, M due, Record record) {
  const M crosses = HAS_STOPS ? due & at_stop() & (no(pending) | crossing) : M{};
  V in[WATCH_IN + 3 * GUARDS], out[MODES_OUT + HELD], jump[JUMP] = {};
  STATES(d, DC) in[d] = y[d];
  in[WAY] = sign, in[CLOCK] = at_least(s, EPS * end), in[CROSSES] = keep(crosses, all(real(1)));
#if DELAYED
  focus(w, s, s), recall(w, s);
#endif
  UNROLL for (int i = 0; i < ROW_VALUES; ++i) in[ROW_IN + i] = w.row[i];
  if (HAS_STOPS) EACH(l, crosses) {
    const i64 index = LANE(stop, l);
    STATES(d, JUMP) LANE(jump[d], l) = mine(launch, JUMPS, l)[index * JUMP + d];
    UNROLL for (int i = 0; i < ROW_GIVEN; ++i) LANE(in[ROW_IN + i], l) = mine(launch, ROWS, l)[(index + 1) * ROW_COPIES * ROW_GIVEN + i];
  }
  STATES(d, DC) in[JUMP_IN + d] = jump[d];
  GUARD(j) {
    in[WATCH_IN + j] = watch.slack[j];
    in[WATCH_IN + GUARDS + j] = watch.due[j], in[WATCH_IN + 2 * GUARDS + j] = watch.idle[j];
  }
  act(w, sign * s, in, out, nullptr);

  const M fires = EVENTS ? due & (out[EVENT] >= 0) : M{};
  const M logs = fires & (fired < all_int(int(launch.max_events)));
  V entry[DC + 1];
  STATES(d, DC) entry[d] = y[d];
  entry[DC] = sign * s;
  if (BACKWARD) {
    record[ACTED] = keep(due & (logs | no(fires)), select(crosses, all(STOP), all(SWITCH))), record[NOW] = s;
    if (MOVES) STATES(i, 3 * DC + 3) record[ACT + i] = i < DC ? y[i] : out[FACTS + i - DC];
  }
#if MOVES && (TANGENT || PROBED)
  V given[4 * DC + 4], moved[2 * DC + 2];
  STATES(i, 3 * DC + 3) given[i] = i < DC ? y[i] : out[FACTS + i - DC];
  STATES(d, DC) given[3 * DC + 3 + d] = y[DC + d];
  given[4 * DC + 3] = select(crosses, jump[D], delay);
  carry(w, sign * s, given, moved, nullptr);
  STATES(d, DC) y[DC + d] = select(due, moved[d], y[DC + d]);
  STATES(i, DC + 1) entry[i] = moved[DC + 1 + i];
  delay = select(due, moved[DC], delay);
#endif
  if (EVENTS && !BACKWARD && launch.table[LOG].data && leader()) EACH(l, logs) {
    real* row = log_row(launch, l, LANE(fired, l));
    STATES(i, DC + 1) row[i] = LANE(entry[i], l);
    row[DC + 1] = TANGENT ? 0 : LANE(out[EVENT], l) - SWITCHES;
  }
  fired += ones(logs);

  STATES(d, D) y[d] = d < DC ? select(due, out[d], y[d]) : y[d] + jump[d];
  GUARD(j) {
    watch.slack[j] = select(due, out[WATCH_OUT + j], watch.slack[j]);
    watch.due[j] = select(due, out[WATCH_OUT + GUARDS + j], watch.due[j]);
    watch.idle[j] = select(due, out[WATCH_OUT + 2 * GUARDS + j], watch.idle[j]);
  }
  MODE(j) w.held[j] = select(due, out[MODES_OUT + j], w.held[j]);
  if (HAS_STOPS) pass_stop(launch, w, crosses);
  const V outcome = out[OUTCOME];
  pending = (pending & no(due)) | (due & (outcome == real(PENDING)));
  crossing = (crossing & no(due)) | crosses;
  restart |= due;
  I why = select(outcome == real(HALTS), all_int(STOPPED), all_int(OK));
  why = select(outcome == real(NEEDS_SLOT), all_int(SLIDES), why);
  why = select(outcome == real(UNDEFINED), all_int(NOT_FINITE), why);
  status = select(due, select(fires & no(logs), all_int(EVENT_LIMIT), why), status);
}
