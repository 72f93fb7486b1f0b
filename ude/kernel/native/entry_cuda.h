// The CUDA kernel. Warps never wait for one another. Each has its own part of the scratch memory:
// matrices, then checkpoints, then the tape.

constexpr int PER_WARP = 32 / G;

extern "C" __global__ void __launch_bounds__(BLOCK) ude_kernel(const Launch launch) {
  const unsigned warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  const int thread = threadIdx.x % 32, seat = thread / G;
  if (warp >= launch.workers) return;
  Weights w = {};
  Stepper lanes = {};
  real* scratch = static_cast<real*>(launch.table[SCRATCH].data) + warp * launch.scratch;
  lanes.scratch = {scratch + thread};

#if BACKWARD
  static_assert(sizeof(Checkpoint) <= CHECKPOINT_SIZE * sizeof(real), "geometry.py sizes the scratch");
  static_assert(RECORD <= RECORD_SIZE, "geometry.py sizes the scratch");
  scratch += 32 * MATRIX_SCRATCH;
  // A trajectory's threads differ only in their guards.
  Checkpoint* stack = reinterpret_cast<Checkpoint*>(scratch) + (SWITCHED ? thread : seat) * launch.checkpoints;
  const Record tape = {scratch + (SWITCHED ? 32 : PER_WARP) * launch.checkpoints * CHECKPOINT_SIZE + seat};
  // A slice's members are fixed by their indices, so the sums repeat bit for bit.
  for (i64 task = warp; task < launch.groups * launch.slices; task += launch.workers) {
    const i64 group = lanes.group = task / launch.slices, slice = task % launch.slices;
    real* shared = cell(launch, D_SHARED, group, slice);
    if (!launch.tier) for (int i = thread; i < SHARED_GRADIENT; i += 32) shared[i] = 0;
    w.load_shared(cell(launch, SHARED, group, 0));
    Sums sums;
    sums.clear();
    for (i64 first = slice * PER_WARP; first < launch.members; first += launch.slices * PER_WARP) {
      const i64 member = lanes.member[0] = first + seat;
      if (member < launch.members && !launch.tier) clear_gradients(launch, group, member);
      const bool used = member < launch.members && is_due(launch, group, member);
      settle();
      int attempts = used ? *cell<int>(launch, ATTEMPTS, group, member) : 0;
      for (int apart = 16; apart >= G; apart /= 2) attempts = max(attempts, __shfl_xor_sync(WARP, attempts, apart));
      if (any(used)) differentiate(launch, lanes, w, sums, used, attempts, tape, launch.tape, stack);
    }
    sums.flush_shared(shared);
  }
#else
  // Only a kernel with matrices in the scratch has fewer warps than tasks.
  for (i64 task = warp; task < launch.groups * launch.slices; task += launch.workers) {
    const i64 group = lanes.group = launch.groups == 1 ? 0 : unsigned(task) / unsigned(launch.slices);
    const i64 member = lanes.member[0] = (task - group * launch.slices) * PER_WARP + seat;
    const bool used = member < launch.members && is_due(launch, group, member);
    if (any(used)) {
      w.load_shared(cell(launch, SHARED, group, 0));
      lanes.start(launch, w, used);
      while (any(lanes.active)) lanes.advance(launch, w, {nullptr});
    }
    if (!MATRIX_SCRATCH) break;
  }
#endif
}
