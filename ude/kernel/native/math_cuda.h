// Elementary functions on the GPU: CUDA's own, but for tanh in float32.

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
#define m_exp LIBM(exp)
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

FN float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FN V m_tanh(V x) {
#if DOUBLE
  return tanh(x);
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
  return DOUBLE && !(x > 1e-30 && x < 1e30) ? fmin(fmax(LIBM(log2)(x), real(-2e3)), real(2e3))
                                            : fminf(fmaxf(__log2f(x), -200.f), 200.f);
}
FN V rough_exp2(V x) { return exp2f(x); }
FN V rough_sqrt(V x) {
#if DOUBLE
  return sqrt(x);
#else
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}
FN V rough_ratio(V a, V b) { return DOUBLE ? a / b : a * quick_reciprocal(b); }
