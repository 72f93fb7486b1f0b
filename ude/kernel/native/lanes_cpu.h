// Lanes on the CPU: one SIMD register holds one number of each of W trajectories.
// With SPREAD there is one trajectory, and all of a register's lanes hold its number.
// V is a real for each lane, I an integer, and M a truth value.

#if DOUBLE
typedef double real;
typedef long long integer;
#define LIBM(name) __builtin_##name
#else
typedef float real;
typedef int integer;
#define LIBM(name) __builtin_##name##f
#endif

#if NARROW
#define BYTES 16
#elif defined(__AVX512DQ__) && !defined(__clang__)
#define BYTES 64
#elif defined(__AVX2__)
#define BYTES 32
#else
#define BYTES 16
#endif

constexpr int WIDTH = BYTES / sizeof(real), W = SPREAD ? 1 : WIDTH;
typedef real V __attribute__((vector_size(BYTES)));
typedef decltype(V() < V()) I;
typedef I M;
typedef V Register;  // holds the sums of a shared gradient

#define FN inline __attribute__((always_inline))
#define CALLED static __attribute__((noinline))
#define TABLEAU TABLE
#define TABLE static constexpr
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
#define INFINITE LIBM(inf)()
#define NOT_A_NUMBER LIBM(nan)("")

FN V all(real x) { return x - V{}; }
FN V all(V x) { return x; }
FN I all_int(integer x) { return x + I{}; }
FN M no(M m) { return ~m; }
FN I ones(M m) { return -m; }
FN V select(M m, V a, V b) { return m < 0 ? a : b; }
FN I select(M m, I a, I b) { return m < 0 ? a : b; }
FN V keep(M m, V x) { return (V)(m & (I)x); }
FN I to_int(V x) { return __builtin_convertvector(x, I); }
FN V to_real(I x) { return __builtin_convertvector(x, V); }

// The builtins are used directly, because <immintrin.h> takes longer to compile than a kernel.
FN unsigned bits(M m) {
#if BYTES == 64 && DOUBLE
  return __builtin_ia32_cvtq2mask512((long long __attribute__((vector_size(64))))m);
#elif BYTES == 64
  return __builtin_ia32_cvtd2mask512(m);
#elif BYTES == 32 && DOUBLE
  return __builtin_ia32_movmskpd256((V)m);
#elif BYTES == 32
  return __builtin_ia32_movmskps256((V)m);
#else
  unsigned result = 0;
  UNROLL for (int l = 0; l < WIDTH; ++l) result |= unsigned(m[l] & 1) << l;
  return result;
#endif
}

FN bool any(M m) { return bits(m) != 0; }

FN unsigned lanes_of(M m) { return bits(m) & ((1u << W) - 1); }

// Runs the statement for each lane `l` of a mask.
#define EACH(l, mask) \
  for (i64 rest_ = lanes_of(mask), l = 0; rest_ && (l = __builtin_ctzll(rest_), true); rest_ &= rest_ - 1)

#if SPREAD
template <class T> struct EveryLane {
  T& x;
  FN auto get() const { return x[0]; }
  FN operator decltype(+T()[0])() const { return x[0]; }
  template <class Value> FN void operator=(Value value) const { x = decltype(get())(value) - T{}; }
  template <class Value> FN void operator+=(Value value) const { *this = get() + value; }
};
template <class T> FN EveryLane<T> every_lane(T& x) { return {x}; }
#define LANE(x, l) every_lane(x)
#else
#define LANE(x, l) (x)[l]
#endif
#define LANE_OF(x, l) (x)[l]  // only to read

// On the GPU several threads carry one trajectory. Here there is one.
FN bool leader() { return true; }
FN void settle() {}
FN int part() { return 0; }
constexpr int TAPE_STRIDE = 1, MATRIX_STRIDE = 1;

// The handler then reports an error, so what the kernel has written is never read.
FN bool cancelled(const Launch& launch) {
  return __atomic_load_n(launch.signals, __ATOMIC_RELAXED) != launch.signals_before && launch.heed();
}
