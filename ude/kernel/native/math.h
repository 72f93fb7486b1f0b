// Loops and arithmetic that are the same on both devices.

#if UNROLL_STATES
#define STATES(d, n) UNROLL for (int d = 0; d < (n); ++d)
#else
#define STATES(d, n) NO_UNROLL for (int d = 0; d < (n); ++d)
#endif
#if UNROLL_STAGES
#define STAGES UNROLL for
#else
#define STAGES NO_UNROLL for
#endif
// A loop over the stages from `first` to before `end`. Unrolled, it lets a GPU read them all at
// once, or keep them in registers, even though the loop around it is not unrolled.
#if EXCHANGES
#define SOME_STAGES(j, first, end) UNROLL for (int j = 0; j < S; ++j) if (j >= (first) && j < (end))
#else
#define SOME_STAGES(j, first, end) STAGES (int j = first; j < (end); ++j)
#endif

constexpr real EPS = DOUBLE ? 2.220446049250313e-16 : 1.1920928955078125e-7;
constexpr real TINY = DOUBLE ? 2.2250738585072014e-308 : 1.1754943508222875e-38;

FN V m_fma(V a, V b, V c);

// For the stepper, which looks for NaN apart. On the CPU, these give `x` if either operand is NaN.
FN V at_most(V x, V high);
FN V at_least(V x, V low);

FN void gather(V& sum, V x) { sum += x; }
FN void gather(V& sum, V a, V b) { sum = m_fma(a, b, sum); }

// A polynomial from its coefficients, lowest power first.
FN V horner(V, double last) { return all(real(last)); }
FN V horner(V x, double first, int /* a leading 1 */) { return x + real(first); }
template <class... Rest>
FN V horner(V x, double first, Rest... rest) { return m_fma(horner(x, rest...), x, all(real(first))); }

// tanh(x) = x (c + P(x^2) / Q(x^2)) in float32: a minimax fit on [0, 9] with relative error 2.2e-8.
// Up to the limit its rounded value stays at or below 1, and there it is exactly 1.
constexpr real TANH_LIMIT = 8.05467606, TANH_SLOPE = 0.017194475533068306;
FN V tanh_above(V z) { return horner(z, 1259243.371, 161193.2759, 3912.790636, 19.22231179); }
FN V tanh_below(V z) { return horner(z, 1281274.209, 598576.7404, 33172.45424, 421.6722853, 1); }

// Adding this rounds to a whole number, and leaves that number in the low bits.
constexpr real ROUNDER = DOUBLE ? 6755399441055744.0 : 12582912.0;
constexpr real LN2_HIGH = DOUBLE ? 0.6931471803691238 : 0.693359375;
constexpr real LN2_LOW = DOUBLE ? 1.9082149292705877e-10 : -2.1219444005469057e-4;

FN V power_of_two(V rounded);  // 2^n, from n + ROUNDER
FN V clamp(V x, real low, real high);  // NaN stays NaN
FN V m_div(V a, V b);

// Splits exp(x) into 2^n (1 + p). Returns p, and sets `rounded` to n + ROUNDER.
FN V exp_parts(V x, V& rounded) {
  rounded = m_fma(x, all(real(1.4426950408889634)), all(ROUNDER));
  const V n = rounded - ROUNDER;
  const V r = m_fma(n, all(-LN2_LOW), m_fma(n, all(-LN2_HIGH), x)), z = r * r;
#if DOUBLE
  const V even = horner(z, 1. / 2, 1. / 24, 1. / 720, 1. / 40320, 1. / 3628800, 1. / 479001600);
  const V odd = horner(z, 1. / 6, 1. / 120, 1. / 5040, 1. / 362880, 1. / 39916800, 1. / 6227020800);
#else
  const V even = horner(z, 1. / 2, 1. / 24, 1. / 720), odd = horner(z, 1. / 6, 1. / 120, 1. / 5040);
#endif
  return m_fma(m_fma(odd, r, even), z, r);
}

FN V precise_exp(V x) {
  constexpr real low = DOUBLE ? -707.5 : -86.5, high = DOUBLE ? 710 : 89;
  V rounded;
  const V p = exp_parts(clamp(x, low, high), rounded);
  // 2^n itself would overflow a little before the result does.
  return keep(no(x < low), m_fma(p, all(real(2)), all(real(2))) * power_of_two(rounded - 1));
}

// For float64.
FN V precise_tanh(V x) {
  // With x = h + n log(2) / 2, Lambert's continued fraction gives tanh(h) = p / q. The addition
  // formula then needs one division, and a shorter chain than a series for exp would.
  x = clamp(x, -20, 20);
  const V rounded = m_fma(x, all(real(2 * 1.4426950408889634)), all(ROUNDER)), n = rounded - ROUNDER;
  const V h = m_fma(n, all(-LN2_LOW / 2), m_fma(n, all(-LN2_HIGH / 2), x)), z = h * h;
  const V p = h * horner(z, 10395., 1260., 21.), q = horner(z, 10395., 4725., 210., 1);
  const V less = power_of_two(rounded) - 1, more = power_of_two(rounded) + 1;
  return m_div(m_fma(less, q, more * p), m_fma(more, q, less * p));
}
