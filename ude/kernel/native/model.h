// What a model's functions are given, beside the parameters that they hold by name.

struct Context {
  const real* matrices;  // the shared parameters
  const real* owned[W];  // each lane's own
  real* scratch;
  mutable V row[ROW + 1];
  V held[HELD + 1];
  M busy;  // the lanes whose results are used
#if DELAYED  // See history.h.
  real* history[W];
  V now, early, late;
  mutable I cursor[LAGS];
  mutable V from[LAGS], to[LAGS];
#endif
};

// The same for the sums of their gradients.
struct Totals {
  V row[ROW + 1];
  real *shared_gradient, *own_gradient[W];
};

// A loop that is still going after this many turns gives NaN.
constexpr int MOST_TURNS = 1 << 16;

// Without a valid index, as in a lane that holds NaN, it is 0.
FN I place_of(V index, int count) { return to_int(keep((index >= 0) & (index < real(count)), index)); }

FN V look_up(const real* table, int count, V index) {
  const I places = place_of(index, count);
  V found;
  UNROLL for (int l = 0; l < W; ++l) LANE(found, l) = table[LANE_OF(places, l)];
  return found;
}

FN V look_up(const Context& w, int offset, int count, V index) {
  const I places = place_of(index, count);
  V found = {};
  EACH(l, w.busy) LANE(found, l) = w.owned[l][offset + LANE_OF(places, l)];
  return found;
}

FN void add_at_own(Totals& a, M live, int offset, int count, V index, V value) {
  const I places = place_of(index, count);
  if (leader()) EACH(l, live) a.own_gradient[l][offset + LANE_OF(places, l)] += LANE_OF(value, l);
  settle();
}

FN void add_at_shared(Totals& a, M live, int offset, int count, V index, V value) {
  const I places = place_of(index, count);
#ifdef __CUDACC__
  // The first thread that has a place adds all of its warp's values there, in a fixed order.
  V sum = 0;
  bool first = true;
  UNROLL for (int other = 0; other < 32; other += G) {
    const bool same = __shfl_sync(WARP, places, other) == places;
    sum += keep(same, __shfl_sync(WARP, keep(live, value), other));
    first &= !same || other >= lane();
  }
  NO_UNROLL for (int turn = 0; turn < WARPS; ++turn) {
    if (turn == warp() && first && leader() && sum != 0) atomicAdd(a.shared_gradient + offset + places, sum);
    settle();
  }
#else
  EACH(l, live) a.shared_gradient[offset + LANE_OF(places, l)] += LANE_OF(value, l);
#endif
}
