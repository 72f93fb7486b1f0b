// As much of CUDA as the kernels use, on the CPU. Each thread of a block is a coroutine, and each warp
// runs as far ahead of the others as its barriers allow, so that a missing one shows. Shared memory
// starts as NaN. Operands lie in the lanes that NVIDIA's PTX manual gives for `mma.m16n8k8`.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __CUDACC__
#define __CUDA_ARCH__ 800
#define __device__
#define __constant__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __align__(n) alignas(n)
#define __launch_bounds__(...)
#define __log2f log2f

static struct { unsigned x; } threadIdx, blockIdx, blockDim;

namespace emulated {

constexpr int STACK = 1 << 19;
struct Barrier { int arrived, generation; };
static struct Thread {
  ucontext_t context;
  Barrier* barrier;
  int generation;
  bool ended;
  double offer[8];
} threads[1024];
static ucontext_t scheduler;
static Barrier block_barrier, warp_barriers[32 * 33];

inline void wait(Barrier& barrier, int count) {
  if (++barrier.arrived == count) return void((barrier.arrived = 0, ++barrier.generation));
  Thread& me = threads[threadIdx.x];
  me.barrier = &barrier, me.generation = barrier.generation;
  swapcontext(&me.context, &scheduler);
}

inline double* offer_of(int lane) { return threads[threadIdx.x / 32 * 32 + lane].offer; }

inline void run_block(void (*body)()) {
  static char* stacks = static_cast<char*>(malloc(1024L * STACK));
  static void (*entry)();
  entry = body;
  for (unsigned i = 0; i < blockDim.x; ++i) {
    Thread& thread = threads[i] = {};
    getcontext(&thread.context);
    thread.context.uc_stack = {stacks + long(i) * STACK, 0, STACK}, thread.context.uc_link = &scheduler;
    makecontext(&thread.context, [] { entry(), threads[threadIdx.x].ended = true; }, 0);
  }
  const auto run_warp = [](unsigned warp) {
    bool ran = false;
    for (threadIdx.x = 32 * warp; threadIdx.x < 32 * warp + 32; ++threadIdx.x) {
      Thread& thread = threads[threadIdx.x];
      if (thread.ended || (thread.barrier && thread.barrier->generation == thread.generation)) continue;
      swapcontext(&scheduler, &thread.context), ran = true;
    }
    return ran;
  };
  for (bool ran = true; ran;) {
    ran = false;
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) while (run_warp(warp)) ran = true;
  }
  for (unsigned i = 0; i < blockDim.x; ++i) if (!threads[i].ended) fputs("The threads are deadlocked.\n", stderr), abort();
}

}  // namespace emulated

inline void __syncthreads() { emulated::wait(emulated::block_barrier, blockDim.x); }
inline void __syncwarp(unsigned mask = ~0u) {
  const int first = threadIdx.x / 32 * 33 + (mask == ~0u ? 32 : __builtin_ctz(mask));
  emulated::wait(emulated::warp_barriers[first], __builtin_popcount(mask));
}

template <class T> T __shfl_sync(unsigned mask, T x, int lane, int width = 32) {
  *emulated::offer_of(threadIdx.x % 32) = x;
  __syncwarp(mask);
  x = *emulated::offer_of(threadIdx.x % 32 / width * width + lane);
  __syncwarp(mask);
  return x;
}
template <class T> T __shfl_xor_sync(unsigned mask, T x, int apart) { return __shfl_sync(mask, x, threadIdx.x % 32 ^ apart); }

template <class Barrier> bool vote(bool mine, int first, int count, Barrier barrier) {
  *emulated::offer_of(threadIdx.x % 32) = mine;
  barrier();
  for (int i = first; i < first + count && !mine; ++i) mine = *emulated::threads[i].offer;
  barrier();
  return mine;
}
inline bool __any_sync(unsigned, bool mine) { return vote(mine, threadIdx.x / 32 * 32, 32, [] { __syncwarp(); }); }
inline bool __syncthreads_or(bool mine) { return vote(mine, 0, blockDim.x, __syncthreads); }

template <class T> T __ldg(const T* from) { return *from; }
template <class T> T __ldcs(const T* from) { return *from; }
template <class T> void __stcs(T* to, T x) { *to = x; }
template <class T> void atomicAdd(T* to, T x) { *to += x; }
template <class To, class From> To same_bits(From x) { return __builtin_bit_cast(To, x); }
#define __int_as_float same_bits<float, int>
#define __uint_as_float same_bits<float, unsigned>
#define __float_as_int same_bits<int, float>
#define __float_as_uint same_bits<unsigned, float>
#define __longlong_as_double same_bits<double, long long>
#define __double_as_longlong same_bits<long long, double>
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, unsigned low) { return __longlong_as_double((long long)high << 32 | low); }

template <class T> void mma(T* c, const T* a, const T* b) {
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 6; ++i) {
    const T x = i < 4 ? a[i] : b[i - 4];
    emulated::offer_of(lane)[i] = sizeof x == 8 ? x : __uint_as_float(__float_as_uint(x) & 0xffffe000);
  }
  __syncwarp();
  for (int i = 0; i < 4; ++i) {
    double sum = c[i];
    for (int k = 0; k < 8; ++k) {
      const double left = emulated::offer_of(lane / 4 * 4 + k % 4)[i / 2 + k / 4 * 2];
      sum += left * emulated::offer_of((lane % 4 * 2 + i % 2) * 4 + k % 4)[4 + k / 4];
    }
    c[i] = sum;
  }
  __syncwarp();
}

static void* dynamic_memory;

// KERNEL

// The handler's pool calls this in each of its threads, and has cut `workers` down to their number.
extern "C" __attribute__((visibility("default"))) int ude_kernel(const Launch* given) {
  if (__atomic_fetch_add(given->counters, 1, __ATOMIC_RELAXED)) return 0;
  static Launch launch;
  launch = *given;
  if (!launch.scratch) launch.workers = launch.groups * ((launch.members + SEATS - 1) / SEATS);
  blockDim.x = launch.block ? launch.block : 32;
  dynamic_memory = malloc(launch.shared);
  for (blockIdx.x = 0; blockIdx.x < launch.workers; ++blockIdx.x) {
    memset(dynamic_memory, 255, launch.shared);
    emulated::run_block([] { emulated_kernel(launch); });
  }
  free(dynamic_memory);
  return 0;
}
