// What the handler passes to a kernel. It is the same for every model.

typedef long long i64;

constexpr int BLOCK = 128;  // the most threads in a CUDA block

// An array with an axis of groups and one of members. A stride is 0 where its axis is broadcast.
struct Table {
  void* data;
  i64 group, member;
};

// In the order of the call's operands, then of its results.
enum TableName {
  Y0, SAVES, STOPS, JUMPS, ROWS, CONTROL /* rtol, dt, atol */, SHARED, OWN,
  STATUS, STEPS, ATTEMPTS, WAS_STIFF,
  YS,  // the saved states, their tangent, or their cotangent
  D_Y0, D_JUMPS, D_ROWS, D_SHARED, D_OWN, SCRATCH,
  TABLES
};

// engine.py lists these in the same order.
struct Settings {
  i64 kernel, stiff_kernel;  // ids; the second is 0 if no method takes over
  i64 derivative;           // of a solve that this process ran
  i64 workers;  // CPU threads that are worth waking, or GPU warps
  i64 groups, members, saves, stops, max_steps;
  i64 slices;             // partial sums of the shared gradient, for each group
  i64 tape, checkpoints;  // capacities, in steps and in states
};

struct Launch : Settings {
  i64 pass;        // 1 when the stiff kernel takes over
  int* left_over;  // set when a trajectory is left for pass 1
  i64* counters;   // CPU only: one for the tasks, then one for each group
  const int* signals;  // CPU only: a kernel gives up once this differs from `signals_before`
  i64 signals_before;
  Table table[TABLES];
};
