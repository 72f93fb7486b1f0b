// Elementary functions on SIMD registers. A lane's result never depends on another lane.

constexpr int FRACTION = DOUBLE ? 52 : 23, BIAS = DOUBLE ? 1023 : 127;
constexpr integer SIGN_BIT = DOUBLE ? -0x7fffffffffffffffLL - 1 : -0x7fffffff - 1;

#define BY_LANE(expression) ({ V r_; UNROLL for (int l = 0; l < WIDTH; ++l) r_[l] = expression; r_; })

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define HAS_FMA 1
#else
#define HAS_FMA 0
#endif
#if HAS_FMA && BYTES >= 32 && !defined(__clang__)
#define GCC_X86 BYTES
#else
#define GCC_X86 0
#endif

// The builtin for an instruction at this width and precision.
#if GCC_X86 == 64 && DOUBLE
#define X86(name, ...) __builtin_ia32_##name##pd512_mask(__VA_ARGS__, 0xff, 4)
#elif GCC_X86 == 64
#define X86(name, ...) __builtin_ia32_##name##ps512_mask(__VA_ARGS__, 0xffff, 4)
#elif DOUBLE
#define X86(name, ...) __builtin_ia32_##name##pd256(__VA_ARGS__)
#else
#define X86(name, ...) __builtin_ia32_##name##ps256(__VA_ARGS__)
#endif

#if GCC_X86 == 64
FN V at_most(V x, V high) { return X86(min, high, x, x); }
FN V at_least(V x, V low) { return X86(max, low, x, x); }
FN V m_sqrt(V x) { return X86(sqrt, x, x); }
#elif GCC_X86
FN V at_most(V x, V high) { return X86(min, high, x); }
FN V at_least(V x, V low) { return X86(max, low, x); }
FN V m_sqrt(V x) { return X86(sqrt, x); }
#else
FN V at_most(V x, V high) { return high < x ? high : x; }
FN V at_least(V x, V low) { return low > x ? low : x; }
FN V m_sqrt(V x) { return BY_LANE(LIBM(sqrt)(x[l])); }
#endif

FN V m_fma(V a, V b, V c) {
#if GCC_X86
  return X86(vfmadd, a, b, c);
#elif HAS_FMA
  return BY_LANE(LIBM(fma)(a[l], b[l], c[l]));
#else
  return a * b + c;
#endif
}

FN V clamp(V x, real low, real high) { return at_most(at_least(x, all(low)), all(high)); }
FN V m_div(V a, V b) { return a / b; }

// These give NaN if either operand is, as JAX's do.
FN V m_max(V a, V b) { return select(b != b, b, at_least(a, b)); }
FN V m_min(V a, V b) { return select(b != b, b, at_most(a, b)); }
FN V m_abs(V x) { return (V)((I)x & ~SIGN_BIT); }
FN V m_mask_bits(V x, V mask) { return (V)((I)x & __builtin_convertvector(mask, I)); }
FN V m_floor(V x) { return BY_LANE(LIBM(floor)(x[l])); }
FN V m_ceil(V x) { return BY_LANE(LIBM(ceil)(x[l])); }
FN V m_trunc(V x) { return BY_LANE(LIBM(trunc)(x[l])); }
FN V m_rint(V x) { return BY_LANE(LIBM(rint)(x[l])); }

// The rarer functions call the C library, once for each run of lanes with equal operands.
CALLED V by_library(real (*function)(real, real), V x, V y) {
  V result = all(real(0));
  for (int l = 0; l < WIDTH; ++l) {
    const bool same = l && ((I)x)[l] == ((I)x)[l - 1] && ((I)y)[l] == ((I)y)[l - 1];
    result[l] = same ? result[l - 1] : function(x[l], y[l]);
  }
  return result;
}
#define LIBRARY_1(name, x) by_library([](real a, real) { return LIBM(name)(a); }, x, x)
#define LIBRARY_2(name, x, y) by_library([](real a, real b) { return LIBM(name)(a, b); }, x, y)
#define m_asin(x) LIBRARY_1(asin, x)
#define m_acos(x) LIBRARY_1(acos, x)
#define m_atan(x) LIBRARY_1(atan, x)
#define m_asinh(x) LIBRARY_1(asinh, x)
#define m_acosh(x) LIBRARY_1(acosh, x)
#define m_atanh(x) LIBRARY_1(atanh, x)
#define m_cbrt(x) LIBRARY_1(cbrt, x)
#define m_erf(x) LIBRARY_1(erf, x)
#define m_erfc(x) LIBRARY_1(erfc, x)
#define m_atan2(x, y) LIBRARY_2(atan2, x, y)
#define m_fmod(x, y) LIBRARY_2(fmod, x, y)

#if DOUBLE
typedef unsigned long long U __attribute__((vector_size(BYTES)));
#else
typedef unsigned U __attribute__((vector_size(BYTES)));
#endif

FN V power_of_two(V rounded) { return (V)(((U)rounded + BIAS) << FRACTION); }

#if GCC_X86 == 64
alignas(64) TABLE real SIXTEENTHS[16] = {
    1.0, 1.0442737824274138, 1.0905077326652577, 1.1387886347566916,
    1.189207115002721, 1.241857812073484, 1.2968395546510096, 1.3542555469368927,
    1.4142135623730951, 1.4768261459394993, 1.5422108254079407, 1.6104903319492543,
    1.681792830507429, 1.7562521603732995, 1.8340080864093424, 1.9152065613971474};

// exp(x) = 2^n exp(r), where n is a multiple of 1/16. One instruction looks up the power of n's
// fraction. Another applies that of its whole part, and overflows or underflows as it should.
FN V m_exp(V x) {
  x = clamp(x, -750, 750);
  const V rounded = m_fma(x, all(real(1.4426950408889634)), all(ROUNDER / 16)), n = rounded - ROUNDER / 16;
  const V r = m_fma(n, all(-LN2_LOW), m_fma(n, all(-LN2_HIGH), x));
  const V* table = reinterpret_cast<const V*>(SIXTEENTHS);
#if DOUBLE
  const V power = __builtin_shuffle(table[0], table[1], (I)rounded);
  // Taylor's series, with its term in r^7 spread over the others by Chebyshev's polynomial.
  const V slope = horner(r, 1.0000000000000022, 1. / 2, 0.16666666662843235, 1. / 24, 0.008333496279944296, 1. / 720);
#else
  const V power = __builtin_shuffle(table[0], (I)rounded), slope = horner(r, 1., 1. / 2, 1. / 6);
#endif
  return X86(scalef, m_fma(power * r, slope, power), n, x);
}
#else
FN V m_exp(V x) { return precise_exp(x); }
#endif

FN V m_expm1(V x) {
  V rounded;
  const V p = exp_parts(clamp(x, -50, DOUBLE ? 710 : 89), rounded);
  const V half = power_of_two(rounded - 1);
  return 2 * m_fma(half, p, half - real(0.5));
}

FN V m_tanh(V x) {
#if DOUBLE
  return precise_tanh(x);
#else
  x = clamp(x, -TANH_LIMIT, TANH_LIMIT);
  const V z = x * x;
  return x * (tanh_above(z) / tanh_below(z) + TANH_SLOPE);
#endif
}

// Splits x > 0 into 2^n m, with m between 1/sqrt(2) and sqrt(2). Returns m.
FN V log_parts(V x, V& n) {
  const U biased = ((U)x + ((U)all(real(1)) - (U)all(real(0.7071067811865476)))) >> FRACTION;
  n = (V)(biased + (U)all(ROUNDER)) - (ROUNDER + BIAS);
  return (V)((U)x - ((biased - BIAS) << FRACTION));
}

FN V m_log(V x) {
  V n;
  const V f = log_parts(x, n) - 1, s = f / (f + 2), z = s * s;
#if DOUBLE
  const V tail = horner(z, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17,
                        2. / 19, 2. / 21);
#else
  const V tail = horner(z, 2. / 3, 2. / 5, 2. / 7, 2. / 9);
#endif
  // log(1 + f) = 2 atanh(s), and 2 s = f - s f.
  const V small = m_fma(s, m_fma(z, tail, -f), f);
  const V result = m_fma(n, all(LN2_HIGH), m_fma(n, all(LN2_LOW), small));
  const V edge = select(x == 0, all(-INFINITE), select(x > 0, x, all(NOT_A_NUMBER)));
  return select((x > 0) & (x < INFINITE), result, edge);
}

FN V m_log1p(V x) {
  const V u = 1 + x;
  return m_log(u) + keep((u > 0) & (u < INFINITE), (x - (u - 1)) / u);
}

CALLED V m_pow(V x, V y) {
  const M plain = (x > 0) & (x < INFINITE) & (m_abs(y) < INFINITE);
  const V result = m_exp(y * m_log(x));
  return any(no(plain)) ? select(plain, result, LIBRARY_2(pow, keep(no(plain), x), y)) : result;
}

// sin(x + quarter pi/2).
CALLED V sine(V x, int quarter) {
  constexpr real high = 1.5707963267948966;
  constexpr real middle = DOUBLE ? 6.123233995736766e-17 : -4.371139000186243e-8;
  constexpr real low = DOUBLE ? -1.4973849048591698e-33 : -1.7151245100058819e-15;
  const V rounded = m_fma(x, all(real(0.6366197723675814)), all(ROUNDER)), n = ROUNDER - rounded;
  const V r = m_fma(n, all(low), m_fma(n, all(middle), m_fma(n, all(high), x))), z = r * r;
#if DOUBLE
  const V s = horner(z, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800,
                     -1. / 1307674368000, 1. / 355687428096000);
  const V c = horner(z, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600,
                     -1. / 87178291200, 1. / 20922789888000);
#else
  const V s = horner(z, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880);
  const V c = horner(z, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800);
#endif
  const U turn = (U)rounded + quarter;
  const V size = select((turn & 1) != 0, c, m_fma(s * z, r, r));
  const V result = select((turn & 2) != 0, -size, size);
  // The reduction above needs a fused multiply-add, and an argument that is not huge.
  const M far = m_abs(x) > real(!HAS_FMA ? 0.75 : DOUBLE ? 1e9 : 1e5);
  if (!any(far)) return result;
  return select(far, quarter ? LIBRARY_1(cos, x) : LIBRARY_1(sin, x), result);
}
FN V m_sin(V x) { return sine(x, 0); }
FN V m_cos(V x) { return sine(x, 1); }

// For step-size control, where a per cent is precise enough. Infinity gives a large number.
FN V rough_log2(V x) {
  V n;
  const V f = log_parts(x, n) - 1;
  return m_fma(horner(f, 1.4527, -0.7106), f, n);
}
FN V rough_exp2(V x) {
  const V rounded = x + ROUNDER;
  return horner(x - (rounded - ROUNDER), 1, 0.7034, 0.2402) * power_of_two(rounded);
}
FN V rough_sqrt(V x) { return m_sqrt(x); }
FN V rough_ratio(V a, V b) { return a * (1 / b); }  // ratios with one divisor share a division
