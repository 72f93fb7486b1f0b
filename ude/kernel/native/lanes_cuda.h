// Lanes on the GPU. A warp steps 32 / G trajectories together, as SIMD lanes do on the CPU.
// The G threads of one trajectory all hold its scalars, and each holds a part of its vectors.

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
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INFINITE real(__int_as_float(0x7f800000))
#define NOT_A_NUMBER real(__int_as_float(0x7fffffff))

constexpr unsigned WARP = 0xffffffff;

FN V all(real x) { return x; }
FN I all_int(int x) { return x; }
FN M no(M m) { return !m; }
FN I ones(M m) { return m; }
FN V select(M m, V a, V b) { return m ? a : b; }
FN I select(M m, I a, I b) { return m ? a : b; }
FN V keep(M m, V x) { return m ? x : real(0); }
FN V to_real(I x) { return x; }

// The vote keeps the whole warp in step, which the shuffles inside a right-hand side rely on.
// A forward solve by single threads has none.
FN bool any_thread(M m) { return G == 1 && !BACKWARD ? m : __any_sync(WARP, m); }
#define any any_thread

#define EACH(l, mask) if (constexpr int l = 0; mask)
#define LANE(x, l) (x)

FN int part() { return threadIdx.x % G; }
FN bool leader() { return part() == 0; }
FN void settle() { __syncwarp(); }
constexpr int TAPE_STRIDE = 32 / G, MATRIX_STRIDE = 32;

// The handler does not wait for a GPU kernel, so it could not report that one gave up.
FN bool cancelled(const Launch&) { return false; }
