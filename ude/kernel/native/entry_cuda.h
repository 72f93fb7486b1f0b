// The CUDA kernel. Warps never wait for one another.

constexpr int PER_WARP = 32 / G;

extern "C" __global__ void __launch_bounds__(BLOCK) ude_kernel(const Launch launch) {
  const unsigned warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  const int seat = threadIdx.x % 32 / G;
  if (warp >= launch.workers) return;
  Weights w = {};
  Stepper lanes = {};

#if BACKWARD
  static_assert(sizeof(Checkpoint) <= CHECKPOINT_SIZE * sizeof(real), "geometry.py sizes the scratch");
  static_assert(RECORD <= RECORD_SIZE, "geometry.py sizes the scratch");
  real* scratch = cell(launch, SCRATCH, warp, 0);
  Checkpoint* stack = reinterpret_cast<Checkpoint*>(scratch) + seat * launch.checkpoints;
  const Record tape = {scratch + PER_WARP * launch.checkpoints * CHECKPOINT_SIZE + seat};
  // A slice's members are fixed by their indices, so the sums repeat bit for bit.
  for (i64 task = warp; task < launch.groups * launch.slices; task += launch.workers) {
    const i64 group = lanes.group = task / launch.slices, slice = task % launch.slices;
    real* shared = cell(launch, D_SHARED, group, slice);
    if (!launch.pass) for (int i = threadIdx.x % 32; i < SHARED_GRADIENT; i += 32) shared[i] = 0;
    w.load_shared(cell(launch, SHARED, group, 0));
    Sums sums;
    sums.clear();
    for (i64 first = slice * PER_WARP; first < launch.members; first += launch.slices * PER_WARP) {
      const i64 member = lanes.member[0] = first + seat;
      if (member < launch.members && !launch.pass) clear_gradients(launch, group, member);
      settle();
      const bool used = member < launch.members && is_due(launch, group, member);
      int attempts = used ? *cell<int>(launch, ATTEMPTS, group, member) : 0;
      for (int apart = 16; apart >= G; apart /= 2) attempts = max(attempts, __shfl_xor_sync(WARP, attempts, apart));
      if (any(used)) differentiate(launch, lanes, w, sums, used, attempts, tape, launch.tape, stack);
    }
    sums.flush_shared(shared);
  }
#else
  const i64 group = lanes.group = launch.groups == 1 ? 0 : warp / unsigned(launch.slices);
  const i64 member = lanes.member[0] = (warp - group * launch.slices) * PER_WARP + seat;
  const bool exists = member < launch.members, used = exists && is_due(launch, group, member);
  if (TANGENT && exists && !used && !launch.pass) clear(launch, YS, group, member, launch.saves * DC);
  if (!any(used)) return;
  w.load_shared(cell(launch, SHARED, group, 0));
  lanes.start(launch, w, used);
  while (any(lanes.active)) lanes.attempt(launch, w, {nullptr});
#endif
}
