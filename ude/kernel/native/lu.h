// LU factors of a small matrix, with partial pivoting done separately in each lane.

#if UNROLL_MATRIX
#define MATRIX UNROLL for
#define MATRIX_FN FN
#else
#define MATRIX NO_UNROLL for
#ifndef __CUDACC__
#define MATRIX_FN __attribute__((noinline))
#else
#define MATRIX_FN __device__ __noinline__
#endif
#endif

constexpr int JACOBIAN_SIZE = DC * DC, FACTORS_SIZE = DC * DC;

FN void swap_where(M m, V& a, V& b) {
  const V first = a;
  a = select(m, b, a);
  b = select(m, first, b);
}

struct Factors {
  Matrix cells;  // multipliers below the diagonal, U above it, and reciprocal pivots on it
  V pivot[DC];   // the row that was exchanged with each row

  FN V& a(int i, int j) const { return cells[i * DC + j]; }

  // Factors `shift * M - jacobian`.
  MATRIX_FN void factor(V shift, Matrix jacobian) {
    MATRIX (int i = 0; i < DC; ++i) MATRIX (int j = 0; j < DC; ++j) {
#if CONSTRAINED
      a(i, j) = MASS[i][j] != 0 ? MASS[i][j] * shift - jacobian[i * DC + j] : -jacobian[i * DC + j];
#else
      a(i, j) = i == j ? shift - jacobian[i * DC + j] : -jacobian[i * DC + j];
#endif
    }
    MATRIX (int k = 0; k < DC; ++k) {
      V largest = m_abs(a(k, k));
      pivot[k] = all(real(k));
      MATRIX (int i = k + 1; i < DC; ++i) {
        pivot[k] = select(m_abs(a(i, k)) > largest, all(real(i)), pivot[k]);
        largest = at_least(largest, m_abs(a(i, k)));
      }
      MATRIX (int i = k + 1; i < DC; ++i) {
        const M chosen = pivot[k] == real(i);
        if (UNROLL_MATRIX || any(chosen)) MATRIX (int j = k; j < DC; ++j) swap_where(chosen, a(k, j), a(i, j));
      }
      a(k, k) = 1 / a(k, k);
      MATRIX (int i = k + 1; i < DC; ++i) {
        const V factor = a(i, k) *= a(k, k);
        MATRIX (int j = k + 1; j < DC; ++j) gather(a(i, j), -factor, a(k, j));
      }
    }
  }

  FN void exchange(int k, V* x) const {
    if (UNROLL_MATRIX || any(pivot[k] != real(k))) {
      MATRIX (int i = k + 1; i < DC; ++i) swap_where(pivot[k] == real(i), x[k], x[i]);
    }
  }

  MATRIX_FN void solve(V* x) const {
    MATRIX (int k = 0; k < DC; ++k) {
      exchange(k, x);
      MATRIX (int i = k + 1; i < DC; ++i) gather(x[i], -a(i, k), x[k]);
    }
    MATRIX (int k = DC - 1; k >= 0; --k) {
      x[k] *= a(k, k);
      MATRIX (int i = 0; i < k; ++i) gather(x[i], -a(i, k), x[k]);
    }
  }

  MATRIX_FN void solve_transposed(V* x) const {
    MATRIX (int k = 0; k < DC; ++k) {
      x[k] *= a(k, k);
      MATRIX (int i = k + 1; i < DC; ++i) gather(x[i], -a(k, i), x[k]);
    }
    MATRIX (int k = DC - 1; k >= 0; --k) {
      V sum = x[k];
      MATRIX (int i = k + 1; i < DC; ++i) gather(sum, -a(i, k), x[i]);
      x[k] = sum;
      exchange(k, x);
    }
  }
};
