// The CPU kernel. Every thread of the pool calls it, and takes work until none is left.

FN i64 take(i64& counter, i64 count) { return __atomic_fetch_add(&counter, count, __ATOMIC_RELAXED); }
FN i64 least(i64 a, i64 b) { return a < b ? a : b; }

// Too large for a stack when the network is wide.
struct Workspace {
  Weights w;
  Sums sums;
  V matrices[MATRIX_SCRATCH + 1];
};

#if BACKWARD

constexpr i64 STEP_BYTES = (RECORD + S * MEMO) * sizeof(V);
constexpr int WINDOW = 256;

// A tape stays in the caches, unless a step is so slow that solving it again would cost more.
static i64 tape_capacity(const Launch& launch) {
  const i64 bytes = TABULATED ? (1 << 29) / least(launch.workers, 4) : 1 << (FIELD ? 25 : 22);
  return least(launch.tape, bytes / STEP_BYTES + SHORTEST_TAPE);
}

static i64 extra_bytes(const Launch& launch) {
  return tape_capacity(launch) * STEP_BYTES + launch.checkpoints * sizeof(Checkpoint);
}

// Lanes run in step, so trajectories of similar length go together.
static int sort_by_attempts(const Launch& launch, i64 group, i64 first, i64 last, i64* keys) {
  int count = 0;
  for (i64 member = first; member < last; ++member) {
    if (!launch.tier) clear_gradients(launch, group, member);
    if (!is_due(launch, group, member)) continue;
    keys[count++] = *cell<int>(launch, ATTEMPTS, group, member) * i64(WINDOW) + member - first;
  }
  for (int gap = 40; gap; gap /= 3) {
    for (int i = gap; i < count; ++i) {
      const i64 key = keys[i];
      int j = i;
      for (; j >= gap && keys[j - gap] > key; j -= gap) keys[j] = keys[j - gap];
      keys[j] = key;
    }
  }
  return count;
}

// A slice's members are fixed by their indices, so no sum depends on the number of threads.
static void work(const Launch& launch, Workspace& space) {
  const i64 capacity = tape_capacity(launch);
  V* records = reinterpret_cast<V*>(&space + 1);
  const Tape tape = {records, records + capacity * RECORD, capacity, capacity};
  Checkpoint* stack = reinterpret_cast<Checkpoint*>(tape.memos + capacity * S * MEMO);
  const i64 size = ((launch.members + launch.slices - 1) / launch.slices + W - 1) / W * W;
  for (i64 task; (task = take(launch.counters[0], 1)) < launch.groups * launch.slices;) {
    const i64 group = task / launch.slices, slice = task % launch.slices;
    const i64 last = least(launch.members, (slice + 1) * size);
    if (!launch.tier) clear(launch, D_SHARED, group, slice, SHARED_GRADIENT);
    Stepper lanes = {};
    lanes.group = group, lanes.scratch = {space.matrices};
    space.w.load_shared(cell(launch, SHARED, group, 0));
    space.sums.shared_gradient = cell(launch, D_SHARED, group, slice);
    for (i64 first = slice * size, keys[WINDOW]; first < last && !cancelled(launch); first += WINDOW) {
      const int count = sort_by_attempts(launch, group, first, least(last, first + WINDOW), keys);
      if (count) space.sums.clear(), space.sums.clear_shared(space.w);
      for (int i = 0; i < count; i += W) {
        M used = {};
        const int n = least(W, count - i);
        for (int l = 0; l < n; ++l) LANE(used, l) = -1, lanes.member[l] = first + keys[i + l] % WINDOW;
        const i64 attempts = keys[i + n - 1] / WINDOW;
        differentiate(launch, lanes, space.w, space.sums, used, attempts, tape, stack);
      }
      if (count) space.sums.flush_shared(space.w);
    }
  }
}

#else

static i64 extra_bytes(const Launch&) { return 0; }

// A lane whose trajectory has ended takes the next one. Starting lanes costs about as much as a
// step, so it waits until the idle lanes have wasted as much as that.
static void drain(const Launch& launch, Workspace& space, i64 group) {
  Weights& w = space.w;
  Stepper lanes = {};
  lanes.group = group, lanes.scratch = {space.matrices};
  w.load_shared(cell(launch, SHARED, group, 0));
  const i64 batch = W * (1 + least(launch.members / (256 * W), 31));
  i64 next = 0, last = 0;
  bool more = true;
  V nowhere[1];
  for (unsigned wasted = 0; (more || any(lanes.active)) && !cancelled(launch);) {
    const int idle = __builtin_popcount(lanes_of(no(lanes.active)));
    wasted += idle;
    if (more && (wasted >= W * REFILL_COST || idle == W)) {
      M fresh = {};
      EACH(l, no(lanes.active)) {
        for (; more && !fresh[l]; ++next) {
          if (next == last) {
            next = take(launch.counters[1 + group], batch);
            last = least(next + batch, launch.members);
            if (!(more = next < last)) break;
          }
          if (is_due(launch, group, next)) LANE(fresh, l) = -1, lanes.member[l] = next;
        }
      }
      if (any(fresh)) lanes.start(launch, w, fresh);
      wasted = 0;
    }
    if (any(lanes.active)) lanes.advance(launch, w, {nowhere});
  }
}

// Several threads may drain one group.
static void work(const Launch& launch, Workspace& space) {
  const i64 visits = least(launch.slices, launch.workers);
  for (i64 task; (task = take(launch.counters[0], 1)) < launch.groups * visits;) {
    drain(launch, space, task % launch.groups);
  }
}

#endif

// Denormal numbers are slow, and XLA's own threads flush them. So every thread here does.
struct FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved = __builtin_ia32_stmxcsr();
  FlushDenormals() { __builtin_ia32_ldmxcsr(saved | 0x8040); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved); }
#elif defined(__aarch64__)
  unsigned long long saved;
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved));
    asm volatile("msr fpcr, %0" ::"r"(saved | 1 << 24));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" ::"r"(saved)); }
#endif
};

static int run(const Launch* given) {
  const Launch launch = *given;
  const i64 bytes = sizeof(Workspace) + extra_bytes(launch), past = launch.history * ENTRY_SIZE;
  char* const given_memory = static_cast<char*>(__builtin_malloc(bytes + W * past * sizeof(real) + 63));
  if (!given_memory) return 1;
  void* memory = given_memory + (-reinterpret_cast<i64>(given_memory) & 63);
  Workspace& space = *static_cast<Workspace*>(memory);
  __builtin_memset(&space.w, 0, sizeof space.w);
#if DELAYED
  for (int l = 0; l < W; ++l) space.w.history[l] = reinterpret_cast<real*>(static_cast<char*>(memory) + bytes) + l * past;
#endif
  [[maybe_unused]] FlushDenormals scope;
  work(launch, space);
  __builtin_free(given_memory);
  return 0;
}

// Returns 0, or 1 if there was no memory.
EXPORT int ude_kernel(const Launch* given) {
#if FIELD || TABULATED
  // A large model's arrays outgrow the stack of a thread that is not ours.
  constexpr i64 numbers = 64 * (COPIES * NS + HELD) + 2 * MODEL_STACK + 8 * FACTORS_SIZE;
  constexpr i64 stack = numbers * (FIELD ? sizeof(real) : sizeof(V));
  if (stack > SPARE_STACK) {
    const auto start = [](void* launch) { return run(static_cast<Launch*>(launch)) ? launch : nullptr; };
    pthread_t thread;
    void* failed = &thread;
    if (start_thread(thread, (stack / (1 << 20) + 2) << 20, start, const_cast<Launch*>(given))) pthread_join(thread, &failed);
    return failed != nullptr;
  }
#endif
  return run(given);
}
