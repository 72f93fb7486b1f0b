// A Rosenbrock method's matrices. Large ones lie in scratch memory, since a thread's stack is
// reserved for every thread that a GPU could hold. A warp's threads interleave theirs.

struct Matrix {
  V* first;
  FN V& operator[](int i) const { return first[i * (MATRIX_SCRATCH ? MATRIX_STRIDE : 1)]; }
  FN Matrix operator+(int i) const { return {&(*this)[i]}; }
};

#if MATRIX_SCRATCH
#define LOCAL_MATRIX(name, size, offset) const Matrix name = scratch + (offset)
#else
#define LOCAL_MATRIX(name, size, offset) V name##_cells[size]; const Matrix name = {name##_cells}
#endif
