// Elementary functions on the GPU: CUDA's own, but for tanh and division, and in float64 for exp.
// CUDA's have branches, which keep a thread from overlapping one evaluation with the next.

#if DOUBLE
#define LIBM(name) name
#else
#define LIBM(name) name##f
#endif

FN V m_fma(V a, V b, V c) { return LIBM(fma)(a, b, c); }
FN V at_most(V x, V high) { return LIBM(fmin)(x, high); }
FN V at_least(V x, V low) { return LIBM(fmax)(x, low); }
// These give NaN if either operand is, as JAX's do.
FN V m_max(V a, V b) { return a > b || a != a ? a : b; }
FN V m_min(V a, V b) { return a < b || a != a ? a : b; }
FN float m_mask_bits(float x, float mask) { return __int_as_float(__float_as_int(x) & int(mask)); }
FN double m_mask_bits(double x, double mask) {
  return __longlong_as_double(__double_as_longlong(x) & i64(mask));
}
#define m_abs LIBM(fabs)
#define m_sqrt LIBM(sqrt)
#define m_floor LIBM(floor)
#define m_ceil LIBM(ceil)
#define m_trunc LIBM(trunc)
#define m_rint LIBM(rint)
#define m_expm1 LIBM(expm1)
#define m_log LIBM(log)
#define m_log1p LIBM(log1p)
#define m_pow LIBM(pow)
#define m_sin LIBM(sin)
#define m_cos LIBM(cos)
#define m_asin LIBM(asin)
#define m_acos LIBM(acos)
#define m_atan LIBM(atan)
#define m_asinh LIBM(asinh)
#define m_acosh LIBM(acosh)
#define m_atanh LIBM(atanh)
#define m_cbrt LIBM(cbrt)
#define m_erf LIBM(erf)
#define m_erfc LIBM(erfc)
#define m_atan2 LIBM(atan2)
#define m_fmod LIBM(fmod)

FN V clamp(V x, real low, real high) { return x < low ? low : x > high ? high : x; }

FN float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#if DOUBLE
FN V power_of_two(V rounded) { return __hiloint2double((__double2loint(rounded) + 1023) << 20, 0); }
FN V m_exp(V x) { return precise_exp(x); }

// The reciprocal depends on `b` alone, so for a constant the compiler takes it once.
FN V m_div(V a, V b) {
  // The instruction flushes a result that is denormal.
  const V scale = (__double2hiint(b) & 0x7fffffff) >= 0x7fd00000 ? 0.25 : 1;
  V rough = b * scale;
  asm("rcp.approx.ftz.f64 %0, %0;" : "+d"(rough));
  rough *= scale;
  const V miss = fma(-b, rough, 1.0), refined = fma(rough, fma(miss, miss, miss), rough);
  // Zeros and infinities make NaN of each correction, and need none.
  const V reciprocal = refined == refined ? refined : rough, first = a * reciprocal;
  const V second = fma(fma(-b, first, a), reciprocal, first);
  return second == second ? second : first;
}
#else
FN V power_of_two(V rounded) { return __int_as_float((__float_as_int(rounded) + 127) << 23); }
FN V m_exp(V x) { return expf(x); }

FN V m_div(V a, V b) {
  // The scale keeps the reciprocal and the remainder clear of denormal numbers.
  const V scale = fabsf(b) < 0x1p-100f ? 0x1p48f : fabsf(b) > 0x1p125f ? 0.125f : 1;
  a *= scale, b *= scale;
  const V reciprocal = quick_reciprocal(b), first = a * reciprocal, second = fmaf(fmaf(-b, first, a), reciprocal, first);
  return second == second ? second : first;
}
#endif

FN V m_tanh(V x) {
#if DOUBLE
  return precise_tanh(x);
#else
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(TANH_LIMIT));
#else
  x = m_min(m_max(x, -TANH_LIMIT), TANH_LIMIT);
#endif
  const V z = x * x;
  x *= m_fma(tanh_above(z), quick_reciprocal(tanh_below(z)), TANH_SLOPE);
  // The reciprocal's last bit could carry the result past 1.
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, 0f3F800000;" : "+f"(x));
  return x;
#else
  return m_min(m_max(x, -1.f), 1.f);
#endif
#endif
}

// For step-size control, where a per cent is precise enough.
FN V rough_log2(V x) {
#if DOUBLE
  const int high = __double2hiint(x);
  return (high >> 20) - 1023 + __log2f(__int_as_float((high & 0xfffff) << 3 | 0x3f800000));
#else
  return __log2f(x);
#endif
}
FN V rough_exp2(V x) {
  return DOUBLE ? exp2f(x - (x + ROUNDER - ROUNDER)) * power_of_two(x + ROUNDER) : exp2f(x);
}
FN V rough_sqrt(V x) {
#if DOUBLE
  return sqrt(x);
#else
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}
FN V rough_ratio(V a, V b) {
#if DOUBLE
  asm("rcp.approx.ftz.f64 %0, %0;" : "+d"(b));
  return a * b;
#else
  return a * quick_reciprocal(b);
#endif
}
