// The backward pass: solve again onto a tape, then undo the accepted steps one by one.
//
// A solve longer than the tape is cut into chunks, and undone from its last chunk to its first.
// A checkpoint is kept at chunk `c` while `c` is the wanted chunk with its low digits in base RADIX
// zeroed or lowered. So memory grows with the logarithm of the steps, and each digit costs one more
// forward pass.

struct Checkpoint {
  Progress progress;
  i64 chunk;
};

struct Reverse {
  Pull pull;
  V last_save, last_stop;  // the latest times that are not yet undone, or -1
  I saves, stops;          // how many are not yet undone

  FN static real time_before(const real* times, i64 count) {
    return count ? distance(times[count - 1]) : real(-1);
  }

  FN void begin(const Launch& launch, const Stepper& lanes, M used) {
    // The forward kernel solved these. Should this one not, the gradient must not look right.
    const V start = keep(lanes.status != OK, all(NOT_A_NUMBER));
    STATES(d, D) pull.end[d] = start, pull.slope[d] = all(real(0));
    saves = all_int(launch.saves), stops = lanes.stop;
    last_save = last_stop = all(real(-1));
    EACH(l, used) {
      LANE(last_save, l) = time_before(lanes.save_times[l], launch.saves);
      if (HAS_STOPS) LANE(last_stop, l) = time_before(lanes.mine(launch, STOPS, l), LANE(stops, l));
    }
  }

  // Reads the cotangent of the latest save that is left, in the lanes `due`. Zero elsewhere.
  FN void take_save(const Launch& launch, const Stepper& lanes, M due, V* ct) {
    STATES(d, D) ct[d] = all(real(0));
    saves -= ones(due);
    EACH(l, due) {
      const real* from = lanes.saved[l] + i64(LANE(saves, l)) * D;
      STATES(d, D) LANE(ct[d], l) = from[d];
      LANE(last_save, l) = time_before(lanes.save_times[l], LANE(saves, l));
    }
  }

  FN void flush_row(const Launch& launch, const Stepper& lanes, Sums& sums, int l) const {
    real* to = lanes.mine(launch, D_ROWS, l) + i64(LANE(stops, l)) * ROW;
    UNROLL for (int i = 0; i < ROW; ++i) {
      if (launch.table[D_ROWS].data && leader()) to[i] = LANE(sums.row[i], l);
      LANE(sums.row[i], l) = 0;
    }
  }

  FN void undo(const Launch& launch, const Stepper& lanes, Weights& w, Sums& sums, Record record) {
    const V from = record[FROM], to = record[TO], kind = record[KIND], size = to - from;
    const M live = kind > SKIPPED;
    UNROLL for (int p = 0; p <= DENSE_ORDER; ++p) STATES(d, D) pull.dense[p][d] = all(real(0));
    for (M due; any(due = live & (last_save > from));) {
      const M inside = due & (last_save < to);
      const V theta = keep(inside, (last_save - from) / size);
      V ct[D];
      take_save(launch, lanes, due, ct);
      STATES(d, D) {
        pull.end[d] += keep(no(inside), ct[d]);
        V term = keep(inside, ct[d]);
        UNROLL for (int p = 0; p <= DENSE_ORDER; ++p) pull.dense[p][d] += term, term *= theta;
      }
    }
    const Span span = {lanes.sign * from, lanes.sign * size, kind == RESTARTED};
    undo_step(w, span, live, record + HEADING, pull, sums);
    if (HAS_STOPS) for (M due; any(due = live & (last_stop >= from));) {
      EACH(l, due) {
        flush_row(launch, lanes, sums, l);
        const i64 index = LANE(stops, l) - 1;
        LANE(stops, l) = index;
        real* jump = lanes.mine(launch, D_JUMPS, l) + index * D;
        if (launch.table[D_JUMPS].data && leader()) STATES(d, D) jump[d] = LANE(pull.end[d], l);
        lanes.load_row(launch, w, l, index);
        LANE(last_stop, l) = time_before(lanes.mine(launch, STOPS, l), index);
      }
    }
  }

  FN void finish(const Launch& launch, const Stepper& lanes, Sums& sums, M used) {
    for (M due; any(due = used & (last_save >= 0));) {
      V ct[D];
      take_save(launch, lanes, due, ct);
      STATES(d, D) pull.end[d] += ct[d];
    }
    EACH(l, used) {
      real* to = lanes.mine(launch, D_Y0, l);
      if (launch.table[D_Y0].data && leader()) STATES(d, D) to[d] = LANE(pull.end[d], l);
      flush_row(launch, lanes, sums, l);
      sums.flush_own(l, lanes.mine(launch, D_OWN, l));
    }
  }
};

// Zeroes the gradients that belong to one trajectory alone. Those not wanted have no data.
FN void clear_gradients(const Launch& launch, i64 group, i64 member) {
  const i64 sizes[] = {D, launch.stops * D, (launch.stops + 1) * ROW, 0, OWN_GRADIENT};
  UNROLL for (int i = 0; i < 5; ++i) {
    if (launch.table[D_Y0 + i].data) clear(launch, D_Y0 + i, group, member, sizes[i]);
  }
}

// Adds the gradients of the lanes in `used`. `attempts` is the most that any of them took.
FN void differentiate(const Launch& launch, Stepper& lanes, Weights& w, Sums& sums, M used,
                      i64 attempts, Record tape, i64 capacity, Checkpoint* stack) {
  lanes.start(launch, w, used);
  Reverse reverse;
  bool begun = false;
  int top = 0;
  i64 wanted = attempts > 0 ? (attempts - 1) / capacity : 0, chunk = 0, next_kept = 0;
  while (true) {
    if (cancelled(launch)) return;
    if (chunk == next_kept && chunk < wanted) {
      if ((top == 0 || stack[top - 1].chunk < chunk) && top < launch.checkpoints) {
        stack[top++] = {lanes, chunk};
      }
      i64 stride = 1;
      while (stride * RADIX <= wanted - chunk) stride *= RADIX;
      next_kept += stride;
    }
    int length = 0;
    for (i64 i = 0; i < capacity && any(lanes.active); ++i) {
      length += lanes.attempt(launch, w, tape + length * RECORD);
    }
    if (chunk < wanted) {
      ++chunk;
      continue;
    }
    if (!begun && any(lanes.active)) {
      // Rounding made this solve longer than the forward kernel's: begin again, with room to spare.
      wanted = 2 * wanted + 1, chunk = next_kept = top = 0;
      lanes.start<false>(launch, w, used);
      continue;
    }
    if (!begun) reverse.begin(launch, lanes, used);
    begun = true;
    if (ROW) EACH(l, used) lanes.load_row(launch, w, l, LANE(reverse.stops, l));
    while (length--) reverse.undo(launch, lanes, w, sums, tape + length * RECORD);
    settle();
    if (--wanted < 0) break;
    while (stack[top - 1].chunk > wanted) --top;
    static_cast<Progress&>(lanes) = stack[top - 1].progress;
    chunk = next_kept = stack[top - 1].chunk;
    settle();
    if (ROW) EACH(l, used) lanes.load_row(launch, w, l, LANE(lanes.stop, l));
  }
  reverse.finish(launch, lanes, sums, used);
}
