// A method's large arrays: a Rosenbrock method's matrices, or the stages of a large state. They lie
// in scratch memory, since a thread's stack is reserved for every thread that a GPU could hold. A
// warp's threads interleave theirs. A smaller field has its stages in shared memory, since each store
// to a stack goes through to the second-level cache.

struct Matrix {
  V* first;
  FN V& operator[](int i) const { return first[i * (MATRIX_SCRATCH || STAGES_SHARED ? MATRIX_STRIDE : 1)]; }
  FN Matrix operator+(int i) const { return {&(*this)[i]}; }
};

#if MATRIX_SCRATCH
#define LOCAL_MATRIX(name, size, offset) const Matrix name = scratch + (offset)
#else
#define LOCAL_MATRIX(name, size, offset) V name##_cells[size]; const Matrix name = {name##_cells}
#endif

// COUNT vectors of N entries.
template <int COUNT, int N> struct Rows {
#if STAGE_SCRATCH || STAGES_SHARED
  Matrix cells;
  FN void place(Matrix at) { cells = at; }
  FN Matrix operator[](int i) const { return cells + i * N; }
#else
  V cells[COUNT][N];
  FN void place(Matrix) {}
  FN V* operator[](int i) { return cells[i]; }
  FN const V* operator[](int i) const { return cells[i]; }
#endif
};
