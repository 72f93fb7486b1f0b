// The backward pass: solve again onto a tape, then undo the accepted steps one by one. That solve
// carries the probe tangent, so its steps suit the derivative too.
//
// A solve longer than the tape is cut into chunks, and undone from its last chunk to its first.
// A checkpoint is kept at chunk `c` while `c` is the wanted chunk with its low digits in base RADIX
// zeroed or lowered. So memory grows with the logarithm of the steps, and each digit costs one more
// forward pass.

struct Tape {
  V *records, *memos;
  i64 capacity, remembered;  // in steps. The first `remembered` have room for their memos.
  FN Record operator[](int step) const {
    return {records + step * RECORD * TAPE_STRIDE, memos + step * S * MEMO * MATRIX_STRIDE, step < remembered};
  }
};

struct Checkpoint {
  Progress progress;
  V held[HELD + 1];
  i64 chunk;
};

struct Reverse {
  Adjoint pull;
  V last_save, last_stop;  // the latest times that are not yet undone, or -1
  V delay;                 // the cotangent of the time of the act that is next to be undone
  I saves, stops, events, steps;  // how many are not yet undone
  M used, failed;

  FN static real time_before(const real* times, i64 count) {
    return count ? distance(times[count - 1]) : real(-1);
  }

  FN void begin(const Launch& launch, const Stepper& lanes, M started) {
    used = started, failed = M{};
    saves = lanes.save, stops = lanes.stop, events = lanes.fired, steps = lanes.steps;
    const M stopped = lanes.status == STOPPED;
    saves = select(stopped, all_int(int(launch.saves)), saves);
    last_save = last_stop = all(real(-1)), delay = all(real(0));
    EACH(l, started) {
      if (Stepper::next_tier(launch, LANE(lanes.status, l))) LANE(used, l) = 0;
      if (!succeeded(*lanes.mine<int>(launch, STATUS, l))) LANE(failed, l) = -1;
      LANE(last_save, l) = time_before(lanes.save_times[l], LANE(saves, l));
      if (HAS_STOPS) LANE(last_stop, l) = time_before(lanes.mine(launch, STOPS, l), LANE(stops, l));
    }
    // If this solve fell short of the forward kernel's, the gradient must not look right.
    const V start = keep(used & (saves < lanes.saves_wanted), all(NOT_A_NUMBER));
    STATES(d, DC) pull.end[d] = start, pull.slope[d] = all(real(0));
    if (EVENTS) for (M due; any(due = used & (saves > lanes.save));) add_save(launch, lanes, due);
  }

  // A trajectory that failed has only the cotangents that are finite.
  FN V counted(M wanted, V ct) const { return keep(wanted & (no(failed) | (m_abs(ct) < INFINITE)), ct); }

  // Reads the cotangent of the latest save that is left, in the lanes `due`. Zero elsewhere.
  FN void take_save(const Launch& launch, const Stepper& lanes, M due, V* ct) {
    STATES(d, DC) ct[d] = all(real(0));
    saves -= ones(due);
    EACH(l, due) {
      read_states(ct, l, lanes.saved[l] + i64(LANE(saves, l)) * NS);
      LANE(last_save, l) = time_before(lanes.save_times[l], LANE(saves, l));
    }
    STATES(d, DC) ct[d] = counted(saves < lanes.saves_wanted, ct[d]);
  }

  FN void add_save(const Launch& launch, const Stepper& lanes, M due) {
    V ct[DC];
    take_save(launch, lanes, due, ct);
    STATES(d, DC) pull.end[d] += ct[d];
  }

  FN void flush_row(const Launch& launch, const Stepper& lanes, Sums& sums, int l) const {
    real* to = lanes.mine(launch, D_ROWS, l) + i64(LANE(stops, l)) * ROW_GIVEN;
    UNROLL for (int i = 0; i < ROW_GIVEN; ++i) {
      if (launch.table[D_ROWS].data && leader()) to[i] = LANE(sums.row[i], l);
      LANE(sums.row[i], l) = 0;
    }
  }

  // Goes back over a stop. With switches, the cotangent of its time follows that of its jump.
  FN void undo_stop(const Launch& launch, const Stepper& lanes, Weights& w, Sums& sums, M due) {
    EACH(l, due) {
      flush_row(launch, lanes, sums, l);
      const i64 index = LANE(stops, l) - 1;
      LANE(stops, l) = index;
      real* jump = lanes.mine(launch, D_JUMPS, l) + index * (NS + MOVES);
      if (launch.table[D_JUMPS].data) write_states(jump, l, pull.end);
      lanes.load_row(launch, w, l, index);
      LANE(last_stop, l) = time_before(lanes.mine(launch, STOPS, l), index);
    }
  }

#if SWITCHED
  FN void undo_act(const Launch& launch, const Stepper& lanes, Weights& w, Sums& sums, Record record) {
    const M acted = used & (record[ACTED] > SKIPPED), crossed = acted & (record[ACTED] == STOP);
    if (!any(acted)) return;
    if (HAS_STOPS) undo_stop(launch, lanes, w, sums, crossed);
#if MOVES
    V given[3 * DC + 3], ct[2 * DC + 2] = {}, back[DC + 1];
    STATES(i, 3 * DC + 3) given[i] = record[ACT + i];
    STATES(d, DC) ct[d] = pull.end[d];
    ct[DC] = delay;
    const M logged = acted & (given[3 * DC + 2] >= 0);
    events -= ones(logged);
    if (EVENTS && launch.table[LOG].data) {
      EACH(l, logged & (events < lanes.events_wanted)) {
        STATES(i, DC + 1) LANE(ct[DC + 1 + i], l) = lanes.log_row(launch, l, LANE(events, l))[i];
      }
      STATES(i, DC + 1) ct[DC + 1 + i] = counted(logged, ct[DC + 1 + i]);
    }
    w.busy = acted;
#if DELAYED
    focus(w, record[NOW], record[NOW]);
#endif
    carry_vjp(w, lanes.sign * record[NOW], given, nullptr, ct, acted, back, sums);
    STATES(d, DC) pull.end[d] = select(acted, back[d], pull.end[d]);
    if (HAS_STOPS && launch.table[D_JUMPS].data && leader()) EACH(l, crossed) {
      lanes.mine(launch, D_JUMPS, l)[i64(LANE(stops, l)) * (DC + 1) + DC] = LANE(back[DC], l);
    }
    delay = select(acted, keep(no(crossed), back[DC]), delay);
#endif
  }
#endif

  FN void spread(V theta, const V* ct, M inside) {
    STATES(d, DC) {
      V term = keep(inside, ct[d]);
      UNROLL for (int p = 0; p <= DENSE_ORDER; ++p) pull.dense[p][d] += term, term *= keep(inside, theta);
    }
  }

  FN void undo(const Launch& launch, const Stepper& lanes, Weights& w, Sums& sums, Record record) {
    const V from = record[FROM], size = record[TO] - from, kind = record[KIND];
    const M live = used & (kind > SKIPPED);
#if SWITCHED
    MODE(j) w.held[j] = record[MODES + j * G + part()];
    undo_act(launch, lanes, w, sums, record);
    if (!any(live)) return;
    const V to = record[REACHED];
    delay = keep(no(live), delay);
#else
    const V to = record[TO];
#endif
    UNROLL for (int p = 0; p <= DENSE_ORDER; ++p) STATES(d, DC) pull.dense[p][d] = all(real(0));
    w.busy = live;
#if DELAYED
    focus(w, from, from + size);
    add_pulls<DENSE_ORDER + 1>(w, live, steps, pull.dense);
    steps -= ones(live);
#endif
    for (M due; any(due = live & (last_save > from));) {
      const M inside = INTERPOLATES ? due & (last_save < to) : M{};
      const V theta = (last_save - from) / size;
      V ct[DC];
      take_save(launch, lanes, due, ct);
      STATES(d, DC) pull.end[d] += keep(no(inside), ct[d]);
      if (INTERPOLATES) spread(theta, ct, inside);
    }
#if SWITCHED
    const M rooted = live & (record[SHARE] <= 1);
    spread(record[SHARE], pull.end, rooted);
    STATES(d, DC) pull.end[d] = keep(no(rooted), pull.end[d]);
#endif
    const Span span = {lanes.sign * from, lanes.sign * size, live & (kind == RESTARTED)};
    undo_step(w, span, live, record + HEADING, pull, sums, lanes.scratch);
#if PROJECTS
    if (any(span.restart)) {
      V y[DC], back[DC];
      STATES(d, DC) y[d] = record[HEADING + d];
      w.busy = span.restart;
      consistent_vjp(w, span.t, y, nullptr, pull.end, span.restart, back, sums);
      STATES(d, DC) pull.end[d] = select(span.restart, back[d], pull.end[d]);
    }
#endif
    if (HAS_STOPS && !SWITCHED) for (M due; any(due = live & (last_stop >= from));) undo_stop(launch, lanes, w, sums, due);
  }

  // A solve that ended just after crossing some stops took no step that would undo them.
  FN void undo_last_stops(const Launch& launch, const Stepper& lanes, Weights& w, Sums& sums) {
    for (M due; any(due = used & (last_stop >= lanes.s));) undo_stop(launch, lanes, w, sums, due);
  }

  FN void finish(const Launch& launch, const Stepper& lanes, Sums& sums) {
    for (M due; any(due = used & (last_save >= 0));) add_save(launch, lanes, due);
    EACH(l, used) {
      real* to = lanes.mine(launch, D_Y0, l);
      if (launch.table[D_Y0].data) write_states(to, l, pull.end);
      flush_row(launch, lanes, sums, l);
      sums.flush_own(l, lanes.mine(launch, D_OWN, l));
    }
  }
};

// Zeroes the gradients that belong to one trajectory alone. Those not wanted have no data.
FN void clear_gradients(const Launch& launch, i64 group, i64 member) {
  const i64 sizes[] = {NS, launch.stops * (NS + MOVES), (launch.stops + 1) * ROW_GIVEN, 0, OWN_GRADIENT};
  UNROLL for (int i = 0; i < 5; ++i) {
    if (launch.table[D_Y0 + i].data) clear(launch, D_Y0 + i, group, member, sizes[i]);
  }
}

// Adds the gradients of the lanes in `used`. `attempts` is the most that any took in the forward
// kernel, which is a guess at the length of this solve.
//
// On a GPU, solving and undoing take turns with the registers. The shared sums last only while a
// chunk is undone, and nothing of the solve's progress outlasts that.
FN void differentiate(const Launch& launch, Stepper& lanes, Weights& w, Sums& sums, M used,
                      i64 attempts, const Tape& tape, Checkpoint* stack) {
  Reverse reverse;
  bool begun = false;
  int top = 0;
  i64 wanted = attempts / tape.capacity, chunk = 0, next_kept = 0;
  while (true) {
    if (cancelled(launch)) return;
    if (chunk == 0) lanes.start(launch, w, used);
    if (chunk == next_kept && chunk < wanted) {
      if (chunk > (top ? stack[top - 1].chunk : 0) && top < launch.checkpoints) {
        Checkpoint& kept = stack[top++];
        kept.progress = lanes, kept.chunk = chunk;
        for (int j = 0; j < HELD; ++j) kept.held[j] = w.held[j];
      }
      i64 stride = 1;
      while (stride * RADIX <= wanted - chunk) stride *= RADIX;
      next_kept += stride;
    }
    int length = 0;
    for (i64 i = 0; i < tape.capacity && any(lanes.active); ++i) {
      length += lanes.advance(launch, w, tape[length]);
    }
    if (!begun) wanted = !any(lanes.active) ? chunk : wanted > chunk ? wanted : chunk + 1;
    if (chunk < wanted) {
      ++chunk;
      continue;
    }
    if (!begun) reverse.begin(launch, lanes, used);
    if (!begun && HAS_STOPS && !SWITCHED) reverse.undo_last_stops(launch, lanes, w, sums);
#if DELAYED
    if (!begun) clear_pulls(w, used, lanes.steps);
#endif
    begun = true;
    if (ROW) EACH(l, used) lanes.load_row(launch, w, l, LANE(reverse.stops, l));
    EACH(l, used) sums.own_gradient[l] = lanes.mine(launch, D_OWN, l);
    settle();
#ifdef __CUDACC__
    sums.clear_shared(w);
#endif
    while (length--) reverse.undo(launch, lanes, w, sums, tape[length]);
    settle();
#ifdef __CUDACC__
    NO_UNROLL for (int turn = 0; turn < WARPS; ++turn) {  // in a fixed order
      if (turn == warp()) sums.flush_shared(w);
      settle();
    }
#endif
    if (--wanted < 0) break;
    while (top && stack[top - 1].chunk > wanted) --top;
    chunk = next_kept = top ? stack[top - 1].chunk : 0;
    static_cast<Progress&>(lanes) = top ? stack[top - 1].progress : Progress{};
    if (!top) continue;
    for (int j = 0; j < HELD; ++j) w.held[j] = stack[top - 1].held[j];
    if (ROW) EACH(l, used) lanes.load_row(launch, w, l, LANE(lanes.stop, l));
  }
#if DELAYED
  add_pulls<1>(w, used, all_int(0), &reverse.pull.end);
#endif
  reverse.finish(launch, lanes, sums);
}
