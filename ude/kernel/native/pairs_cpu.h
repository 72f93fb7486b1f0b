// Lanes in two SIMD registers, for large ensembles. The two chains of instructions hide each other's
// latency, and share each weight that is loaded and each gradient sum that is stored.
// The rest of the kernel follows inside this namespace, where these names hide the plain ones.

namespace paired {

constexpr int W = 2 * WIDTH;

// Without its own copying, GCC moves a pair through general registers.
template <class T> struct Pair {
  T a, b;
  Pair() = default;
  FN Pair(T a, T b) : a(a), b(b) {}
  FN Pair(const Pair& other) : a(other.a), b(other.b) {}
  FN Pair& operator=(const Pair& other) { return a = other.a, b = other.b, *this; }
  using Number = decltype(+T()[0]);
  FN Number& operator[](int l) { return reinterpret_cast<Number*>(this)[l]; }
  FN Number operator[](int l) const { return reinterpret_cast<const Number*>(this)[l]; }
  FN Pair operator-() const { return {-a, -b}; }
};
template <class T> FN Pair<T> join(T a, T b) { return {a, b}; }

typedef Pair<::V> V;
typedef Pair<::I> I;
typedef I M;

#define OPERATOR(op) \
  template <class T> FN auto operator op(Pair<T> x, Pair<T> y) { return join(x.a op y.a, x.b op y.b); } \
  template <class T> FN auto operator op(Pair<T> x, typename Pair<T>::Number y) { return join(x.a op y, x.b op y); } \
  template <class T> FN auto operator op(typename Pair<T>::Number x, Pair<T> y) { return join(x op y.a, x op y.b); }
#define ASSIGNING(op) \
  OPERATOR(op) \
  template <class T> FN Pair<T>& operator op##=(Pair<T>& x, Pair<T> y) { return x = x op y; }
ASSIGNING(+) ASSIGNING(-) ASSIGNING(*) ASSIGNING(/) ASSIGNING(&) ASSIGNING(|) ASSIGNING(^)
OPERATOR(<) OPERATOR(<=) OPERATOR(>) OPERATOR(>=) OPERATOR(==) OPERATOR(!=)

#define BOTH(name) \
  template <class... T> FN auto name(Pair<T>... x) { return join(::name(x.a...), ::name(x.b...)); }
BOTH(no) BOTH(ones) BOTH(select) BOTH(keep) BOTH(to_int) BOTH(to_real) BOTH(at_most) BOTH(at_least)
BOTH(m_fma) BOTH(m_div) BOTH(m_max) BOTH(m_min) BOTH(m_abs) BOTH(m_mask_bits) BOTH(m_sqrt)
BOTH(m_uniform) BOTH(m_floor) BOTH(m_ceil) BOTH(m_trunc) BOTH(m_rint)
BOTH(m_exp) BOTH(m_expm1) BOTH(m_tanh) BOTH(m_log) BOTH(m_log1p) BOTH(m_pow) BOTH(m_sin) BOTH(m_cos)
BOTH(rough_log2) BOTH(rough_exp2) BOTH(rough_sqrt) BOTH(rough_ratio)

FN V by_library(real (*function)(real, real), V x, V y) {
  return {::by_library(function, x.a, y.a), ::by_library(function, x.b, y.b)};
}

FN V all(real x) { return {::all(x), ::all(x)}; }
FN V all(V x) { return x; }
FN I all_int(integer x) { return {::all_int(x), ::all_int(x)}; }
FN bool any(M m) { return ::any(m.a | m.b); }
FN unsigned lanes_of(M m) { return bits(m.a) | bits(m.b) << WIDTH; }

FN void gather(V& sum, V x) { sum += x; }
FN void gather(V& sum, V x, V y) { sum = m_fma(x, y, sum); }
FN void gather(Register& sum, V x) { sum += x.a + x.b; }
FN void gather(Register& sum, V x, V y) { sum = ::m_fma(x.b, y.b, ::m_fma(x.a, y.a, sum)); }
