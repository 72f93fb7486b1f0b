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
