// Lanes on the GPU. A team, which is a warp or a block, steps TEAM / G trajectories together, as SIMD
// lanes do on the CPU. The G threads of one trajectory all hold its scalars, and each holds a part of
// its vectors. They lie in one warp, or else they are the whole block.

#if DOUBLE
typedef double real;
#else
typedef float real;
#endif

constexpr int W = 1;
typedef real V;
typedef int I;
typedef bool M;
typedef V Register;

#define FN __device__ __forceinline__
#define CALLED static __device__ __noinline__
#define TABLE static __device__ constexpr
#define TABLEAU static __constant__ constexpr  // All threads read the same entry.
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INFINITE real(__int_as_float(0x7f800000))
#define NOT_A_NUMBER real(__int_as_float(0x7fffffff))

constexpr unsigned WARP = 0xffffffff;
constexpr int SEATS = TEAM / G, WARPS = TEAM / 32;

FN V all(real x) { return x; }
FN I all_int(int x) { return x; }
FN M no(M m) { return !m; }
FN I ones(M m) { return m; }
FN V select(M m, V a, V b) { return m ? a : b; }
FN I select(M m, I a, I b) { return m ? a : b; }
FN V keep(M m, V x) { return m ? x : real(0); }
FN I to_int(V x) { return x; }
FN V to_real(I x) { return x; }

// The vote keeps the whole team in step, which the shuffles and barriers inside a right-hand side
// rely on. A forward solve by single threads has none, and one trajectory's threads always agree.
FN bool any_thread(M m) {
  if (G > 32 || (G == 1 && !BACKWARD)) return m;
  return WARPS > 1 ? __syncthreads_or(m) : __any_sync(WARP, m);
}
#define any any_thread

#define EACH(l, mask) if (constexpr int l = 0; mask)
#define LANE(x, l) (x)
#define LANE_OF LANE

// These are signed, so that a constant added to an index moves into the instruction.
FN int thread() { return threadIdx.x % TEAM; }
FN int lane() { return threadIdx.x % 32; }
FN int warp() { return threadIdx.x % TEAM / 32; }
FN int seat() { return threadIdx.x % TEAM / G; }
FN int part() { return threadIdx.x % G; }
FN bool leader() { return part() == 0; }
// Barriers for a team, and for one trajectory's threads.
FN void settle() { WARPS > 1 ? __syncthreads() : __syncwarp(); }
FN void meet() { G > 32 ? __syncthreads() : __syncwarp(); }
constexpr int TAPE_STRIDE = FIELD ? TEAM : SEATS, MATRIX_STRIDE = TEAM;

// The handler does not wait for a GPU kernel, so it could not report that one gave up.
FN bool cancelled(const Launch&) { return false; }
