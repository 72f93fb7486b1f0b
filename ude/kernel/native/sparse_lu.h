// LU factors of a sparse matrix, in the pattern that sparse.py has worked out. The pivots are the
// diagonal's. Where one is poor the step fails its error test, and a shorter step makes it larger.

#define MATRIX NO_UNROLL for
#define BEFORE_PIVOT(p, i) MATRIX (int p = LU_STARTS[i]; p < LU_DIAGONALS[i]; ++p)
#define AFTER_PIVOT(p, i) MATRIX (int p = LU_DIAGONALS[i] + 1; p < LU_STARTS[i + 1]; ++p)

constexpr int JACOBIAN_SIZE = sizeof LU_PLACES / sizeof(int) - 1, FACTORS_SIZE = LU_STARTS[DC];

#ifndef __CUDACC__
#define MATRIX_FN __attribute__((noinline))
#else
#define MATRIX_FN __device__ __noinline__
#endif

struct Factors {
  Matrix a;  // multipliers before each row's pivot, then its reciprocal, then U

  // Factors `shift * I - jacobian`.
  MATRIX_FN void factor(V shift, Matrix jacobian) {
    MATRIX (int p = 0; p < FACTORS_SIZE; ++p) a[p] = all(real(0));
    MATRIX (int e = 0; e < JACOBIAN_SIZE; ++e) a[LU_PLACES[e]] = -jacobian[e];
    V row[DC];
    MATRIX (int k = 0; k < DC; ++k) {
      const int i = LU_ORDER[k];
      MATRIX (int p = LU_STARTS[i]; p < LU_STARTS[i + 1]; ++p) row[LU_COLUMNS[p]] = a[p];
      row[i] += shift;
      BEFORE_PIVOT(p, i) {
        const int j = LU_COLUMNS[p];
        const V factor = a[p] = row[j] * a[LU_DIAGONALS[j]];
        AFTER_PIVOT(q, j) gather(row[LU_COLUMNS[q]], -factor, a[q]);
      }
      a[LU_DIAGONALS[i]] = 1 / row[i];
      AFTER_PIVOT(p, i) a[p] = row[LU_COLUMNS[p]];
    }
  }

  MATRIX_FN void solve(V* x) const {
    MATRIX (int k = 0; k < DC; ++k) {
      const int i = LU_ORDER[k];
      V sum = x[i];
      BEFORE_PIVOT(p, i) gather(sum, -a[p], x[LU_COLUMNS[p]]);
      x[i] = sum;
    }
    MATRIX (int k = DC - 1; k >= 0; --k) {
      const int i = LU_ORDER[k];
      V sum = x[i];
      AFTER_PIVOT(p, i) gather(sum, -a[p], x[LU_COLUMNS[p]]);
      x[i] = sum * a[LU_DIAGONALS[i]];
    }
  }

  MATRIX_FN void solve_transposed(V* x) const {
    MATRIX (int k = 0; k < DC; ++k) {
      const int i = LU_ORDER[k];
      const V known = x[i] *= a[LU_DIAGONALS[i]];
      AFTER_PIVOT(p, i) gather(x[LU_COLUMNS[p]], -a[p], known);
    }
    MATRIX (int k = DC - 1; k >= 0; --k) {
      const int i = LU_ORDER[k];
      const V known = x[i];
      BEFORE_PIVOT(p, i) gather(x[LU_COLUMNS[p]], -a[p], known);
    }
  }
};
