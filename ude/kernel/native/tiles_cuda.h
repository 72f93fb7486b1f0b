// Dense layers on tensor cores. The rows of the exchange are one operand, so that a layer is a matrix
// product over a block's trajectories, and so is its gradient. The warps share out the result. A warp
// that kept its own layers in registers would need no barrier, but would split every weight itself.
//
// The instruction adds A (16 x 8) times B (8 x 8) to C. Lane `4 g + t` holds A at rows g and g + 8 and
// depths t and t + 4; B at those depths and column g; and C at those rows and columns 2t and 2t + 1.
// An index may be renumbered if all operands agree. Here each such pair is two neighbours in memory.

struct __align__(2 * sizeof(real)) Pair {
  real first, second;
};
struct __align__(16) Four {
  Pair near, far;
};
FN Pair& pair_at(real* place) { return *reinterpret_cast<Pair*>(place); }
FN int quad() { return lane() / 4; }
FN int in_quad() { return threadIdx.x % 4; }

// Float32 is split into two TensorFloat-32 numbers of 11 bits each, and three of their four products
// give nearly its full precision (Ootomo and Yokota 2022). The instruction itself drops the low bits
// of `high`. Float64 has its own instruction.
template <int N> struct Fragment {
  real high[N], low[N];
  FN void set(int i, real x) { high[i] = x, low[i] = x - __uint_as_float(__float_as_uint(x) & 0xffffe000); }
  FN void set(int i, Pair x) { set(i, x.first), set(i + 1, x.second); }
  FN void set(Four x) { set(0, x.near), set(2, x.far); }
};

#if !DOUBLE
FN void mma(real* c, const real* a, const real* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}
#elif __CUDA_ARCH__ >= 900
FN void mma(real* c, const real* a, const real* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}
#else
FN void mma(real* c, const real* a, const real* b) {
  UNROLL for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(c[i % 2 * 2]), "+d"(c[i % 2 * 2 + 1]) : "d"(a[i]), "d"(b[i / 2]));
  }
}
#endif

// A tile of a result. The instruction rounds towards zero, so the small terms are summed apart.
template <int CHAINS> struct Tile {
  real sums[CHAINS][4] = {};
  FN void add(const Fragment<4>& a, const Fragment<2>& b) {
    if (!DOUBLE) mma(sums[CHAINS > 1], a.low, b.high), mma(sums[CHAINS - 1], a.high, b.low);
    mma(sums[0], a.high, b.high);
  }
  FN real operator[](int i) const {
    return DOUBLE || CHAINS == 1 ? sums[0][i] : sums[0][i] + (CHAINS == 2 ? sums[1][i] : sums[1][i] + sums[CHAINS - 1][i]);
  }
};

// The most tiles in a row that one warp should take, which share the reading and splitting of A.
constexpr FN int widest_job(int rows, int columns, int most) {
  int width = most;
  while (width > 1 && (columns % width || rows * columns / width < WARPS)) --width;
  return width;
}

// A matrix that layout.py has padded and put in the order in which lanes read it. Splitting it there too
// would double the reads, which costs more than it saves.
template <int N, int COLUMNS> struct Packed {
  static constexpr int ROWS = N, DEPTH = COLUMNS;
  const real* first;
  FN Four get(int tile, int k) const {
    return (reinterpret_cast<const Four*>(first) + (tile * ((COLUMNS + 15) / 16 * 64) + lane()))[32 * k];
  }
};

template <int N, int DOWN, int COLUMNS, int ACROSS> struct Strided {
  static constexpr int ROWS = N, DEPTH = COLUMNS;
  const real* first;
  FN real at(int i, int j) const { return i < N && j < COLUMNS ? first[i * DOWN + j * ACROSS] : 0; }
  FN Four get(int tile, int k) const {
    const int i = 16 * tile + 2 * quad(), j = 8 * k + 2 * in_quad();
    return {{at(i, j), at(i + 1, j)}, {at(i, j + 1), at(i + 1, j + 1)}};
  }
};

struct Places {
  int source, result;
};

// The trajectory of a column. In this order neither B's reads nor C's writes meet in a bank.
FN int seat_of(int column) { return column ^ column >> 2; }

// Multiplies one or two vectors in each row of the exchange by a matrix. A warp's job is a block of
// the result's tiles, whose columns of tiles take the vectors in turn.
template <int COUNT, class Layer> FN void multiply(real* scratch, Layer matrix, const Places (&places)[COUNT]) {
  constexpr int rows = (Layer::ROWS + 15) / 16, columns = COUNT * SEATS / 8, depth = (Layer::DEPTH + 7) / 8;
  constexpr int width = widest_job(rows, columns, 4), height = widest_job(columns / width, rows, width > 2 ? 1 : 2);
  constexpr int down = rows / height, jobs = down * columns / width;
  NO_UNROLL for (int job = warp(); job < jobs; job += WARPS) {
    const int top = job % down * height, left = width == columns ? 0 : job / down * width;
    const auto place = [&](int n) { return (left + n) % COUNT ? places[COUNT - 1] : places[0]; };
    const auto row_of = [&](int n, int column) { return exchange(scratch) + ((left + n) / COUNT * 8 + seat_of(column)) * EXCHANGE; };
    Tile<(height * width > 1 ? 2 : 3)> c[height][width];
    PRAGMA(unroll 8) for (int k = 0; k < depth; ++k) {
      Fragment<4> a[height];
      UNROLL for (int m = 0; m < height; ++m) a[m].set(matrix.get(top + m, k));
      UNROLL for (int n = 0; n < width; ++n) {
        Fragment<2> b;
        b.set(0, pair_at(row_of(n, quad()) + place(n).source + 2 * in_quad() + 8 * k));
        UNROLL for (int m = 0; m < height; ++m) c[m][n].add(a[m], b);
      }
    }
    UNROLL for (int m = 0; m < height; ++m) UNROLL for (int n = 0; n < width; ++n) UNROLL for (int i = 0; i < 2; ++i) {
      real* to = row_of(n, 2 * in_quad() + i) + place(n).result;
      pair_at(to + (top + m) * 16 + 2 * quad()) = {c[m][n][i], c[m][n][2 + i]};
    }
  }
}

// Adds to neighbouring sums in memory. No other thread adds there, but an atomic does not wait.
#if !DOUBLE && __CUDA_ARCH__ >= 900
constexpr int ADDED = 4;
FN void add_to(real* sums, const real* x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(sums), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]) : "memory");
}
#else
constexpr int ADDED = 1;
FN void add_to(real* sums, const real* x) { atomicAdd(sums, *x); }
#endif

// A block's sum of outer products, in squares of 16. It lies in registers, or at PLACE in the scratch.
template <int N, int COLUMNS, i64 PLACE> struct OuterSum {
  static constexpr int rows = (N + 15) / 16, columns = (COLUMNS + 15) / 16;
  static constexpr int width = widest_job(rows, columns, 2), jobs = rows * columns / width;
  static constexpr int turns = (jobs + WARPS - 1) / WARPS;
  real held[PLACE < 0 ? turns : 1][8 * width];

  // Calls `use(first row, first column, sums)` for each of this warp's jobs. `sums(8 n + i)` is the
  // entry of square `n` in row `2 g + i / 4` and column `4 t + i % 4`.
  template <class Use> FN void for_jobs(real* scratch, Use use) {
    PRAGMA(unroll(PLACE < 0 ? turns : 1)) for (int turn = 0; turn < turns; ++turn) {
      const int job = turn * WARPS + warp();
      if (jobs % WARPS && job >= jobs) break;
      use(job % rows * 16, job / rows * width * 16, [&](int i) -> real& {
        if constexpr (PLACE < 0) return held[turn][i];
        else return (scratch + PLACE + (job * 256 * width + ADDED * lane()))[i / ADDED * ADDED * 32 + i % ADDED];
      });
    }
  }

  FN void clear(real* scratch) {
    for_jobs(scratch, [&](int, int, auto sums) { UNROLL for (int i = 0; i < 8 * width; ++i) sums(i) = 0; });
  }

  // The trajectories are the depth of this product.
  FN void add(real* scratch, int left, int right) {
    for_jobs(scratch, [&](int first_row, int first_column, auto sums) {
      Tile<1> c[width][2];
      UNROLL for (int k = 0; k < SEATS / 8; ++k) {
        real *near = exchange(scratch) + (8 * k + in_quad()) * EXCHANGE + 2 * quad(), *far = near + 4 * EXCHANGE;
        Fragment<4> a;
        a.set({pair_at(near + left + first_row), pair_at(far + left + first_row)});
        UNROLL for (int n = 0; n < width; ++n) {
          const Pair x = pair_at(near + right + first_column + 16 * n), y = pair_at(far + right + first_column + 16 * n);
          Fragment<2> even, odd;
          even.set(0, Pair{x.first, y.first}), odd.set(0, Pair{x.second, y.second});
          c[n][0].add(a, even), c[n][1].add(a, odd);
        }
      }
      real terms[8 * width];
      UNROLL for (int i = 0; i < 8 * width; ++i) terms[i] = c[i / 8][i % 2][i % 8 / 2];
      UNROLL for (int i = 0; i < 8 * width; ++i) {
        const bool padding = (N % 16 && first_row + 2 * quad() >= N) || (COLUMNS % 16 && first_column + i / 8 * 16 + 4 * in_quad() >= COLUMNS);
        if (PLACE < 0) sums(i) += terms[i];
        else if (i % ADDED == 0 && !padding) add_to(&sums(i), terms + i);
      }
    });
  }

  FN void flush(real* scratch, real* to) {
    for_jobs(scratch, [&](int first_row, int first_column, auto sums) {
      const int top = first_row + 2 * quad(), left = first_column + 4 * in_quad();
      real* const corner = to + (top * COLUMNS + left);
      UNROLL for (int k = 0; k < 8 * width; ++k) {
        const int i = k % 8 / 4, j = k / 8 * 16 + k % 4;
        if (top + i < N && left + j < COLUMNS) atomicAdd(corner + (i * COLUMNS + j), sums(k));
      }
    });
    __syncwarp();
  }
};
