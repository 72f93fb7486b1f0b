// What the handler passes to a kernel. It is the same for every model.

typedef long long i64;

constexpr int BLOCK = 128;  // the most threads in a CUDA block of warps that work alone
constexpr int MOST_TIERS = 8;

// An array with an axis of groups and one of members. A stride is 0 where its axis is broadcast.
// An empty one has no data.
struct Table {
  void* data;
  i64 group, member;
};

// In the order of the call's operands, then of its results. A solve has no tables from YS on.
enum TableName {
  Y0, SAVES, STOPS, JUMPS, ROWS, CONTROL /* rtol, dt, a tangent's rtol, atol */, SHARED, OWN,
  STATUS, STEPS, ATTEMPTS, TIER, SAVED, FIRED,
  YS, LOG,  // the saved states and the events, their tangent, or their cotangent
  SCRATCH,
  OWN_TIER,  // a derivative's, which starts at the solve's
  D_Y0, D_JUMPS, D_ROWS, D_SHARED, D_OWN,
  TABLES
};

// engine.py lists these in the same order.
struct Settings {
  i64 groups, members, saves, stops, max_steps, max_events;
  i64 methods;            // 2 if a stiff kernel takes over
  i64 watches;            // whether a stiff trajectory is given up, to that kernel or to the caller
  i64 slices;             // partial sums of the shared gradient, for each group
  i64 tape, checkpoints;  // capacities, in steps and in states
  i64 memos;              // a GPU team's room for them, in reals
};

// A trajectory starts in tier 0, and is handed up to the stiff method, which is the next tier, or
// to the same method with room for more sliding surfaces or a longer past.
// Each tier has a kernel.
struct Tier {
  i64 kernel;   // its name
  i64 workers;  // CPU threads that are worth waking, or GPU teams
  i64 scratch;  // reals for each team
  i64 block;    // threads in a team that is a CUDA block, or 0
  i64 shared;   // bytes of shared memory for it
  i64 history;  // steps that a trajectory with delays can remember
};

struct Launch : Settings, Tier {
  i64 tier, tiers;
  int* wanted;    // for each tier, set when a trajectory is left for it; or null
  i64* counters;  // CPU only: one for the tasks, then one for each group
  const int* signals;  // CPU only: once this differs from `signals_before`, a kernel asks `heed`
  i64 signals_before;
  bool (*heed)();
  Table table[TABLES];
};
