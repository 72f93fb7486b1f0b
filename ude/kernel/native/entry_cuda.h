// The CUDA kernel. Teams never wait for one another. Each has its own part of the scratch memory:
// what the model keeps there, histories, matrices, checkpoints, the tape, then its memos.

#if EXCHANGES
#define BOUNDS __launch_bounds__(TEAM, RESIDENT)
#else
#define BOUNDS __launch_bounds__(BLOCK, RESIDENT * TEAM / BLOCK)  // Zero sets no limit.
#endif

extern "C" __global__ void BOUNDS ude_kernel(const Launch launch) {
  const unsigned team = EXCHANGES ? blockIdx.x : blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (team >= launch.workers) return;
  Weights w = {};
  Stepper fresh = {};
  real* scratch = w.scratch = static_cast<real*>(launch.table[SCRATCH].data) + team * launch.scratch;
  scratch += MODEL_SCRATCH;
#if DELAYED
  w.history[0] = scratch + seat() * launch.history * ENTRY_SIZE;
  scratch += SEATS * launch.history * ENTRY_SIZE;
#endif
#if STAGES_SHARED
  fresh.scratch = {shared_memory + (SEATS * EXCHANGE + thread())};
#else
  fresh.scratch = {scratch + thread()};
#endif

#if BACKWARD
  static_assert(sizeof(Checkpoint) <= CHECKPOINT_SIZE * sizeof(real), "geometry.py sizes the scratch");
  static_assert(RECORD <= RECORD_SIZE, "geometry.py sizes the scratch");
  scratch += TEAM * MATRIX_SCRATCH;
  // A trajectory's threads differ only in their guards, or in their parts of a field.
  constexpr bool differ = SWITCHED || FIELD;
  Checkpoint* stack = reinterpret_cast<Checkpoint*>(scratch) + (differ ? thread() : seat()) * launch.checkpoints;
  scratch += (differ ? TEAM : SEATS) * launch.checkpoints * CHECKPOINT_SIZE;
  const Tape tape = {scratch + (FIELD ? thread() : seat()), scratch + launch.tape * RECORD * TAPE_STRIDE + thread(), launch.tape,
                     MEMO ? launch.memos / (S * MEMO * TEAM) : 0};
  // A slice's members are fixed by their indices, so the sums repeat bit for bit.
  for (i64 task = team; task < launch.groups * launch.slices; task += launch.workers) {
    const i64 group = fresh.group = task / launch.slices, slice = task % launch.slices;
    real* shared = cell(launch, D_SHARED, group, slice);
    if (!launch.tier) for (int i = thread(); i < SHARED_GRADIENT; i += TEAM) shared[i] = 0;
    w.load_shared(cell(launch, SHARED, group, 0));
    Sums sums;
    sums.clear(), sums.shared_gradient = shared;
    for (i64 first = slice * SEATS; first < launch.members; first += launch.slices * SEATS) {
      Stepper lanes = fresh;
      const i64 member = lanes.member[0] = first + seat();
      if (member < launch.members && !launch.tier) clear_gradients(launch, group, member);
      const bool used = member < launch.members && is_due(launch, group, member);
      settle();
      if (!any(used)) continue;
      const int attempts = most_in_team(used ? *cell<int>(launch, ATTEMPTS, group, member) : 0);
      differentiate(launch, lanes, w, sums, used, attempts, tape, stack);
    }
  }
#else
  const i64 slices = (launch.members + SEATS - 1) / SEATS;
  for (i64 task = team; task < launch.groups * slices; task += launch.workers) {
    Stepper lanes = fresh;
    const i64 group = lanes.group = launch.groups == 1 ? 0 : unsigned(task) / unsigned(slices);
    const i64 member = lanes.member[0] = (task - group * slices) * SEATS + seat();
    const bool used = member < launch.members && is_due(launch, group, member);
    if (any(used)) {
      w.load_shared(cell(launch, SHARED, group, 0));
      lanes.start(launch, w, used);
      while (any(lanes.active)) lanes.advance(launch, w, {nullptr});
    }
    // Only a kernel that needs scratch has fewer teams than tasks.
    if (!MATRIX_SCRATCH && !MODEL_SCRATCH && !DELAYED) break;
  }
#endif
}
