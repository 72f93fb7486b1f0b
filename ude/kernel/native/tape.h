// One step, as the stepper and a method see it, and its record for the backward pass.

// The GPU interleaves the records of a warp's trajectories.
struct Record {
  V* first;
  FN V& operator[](int i) const { return first[i * TAPE_STRIDE]; }
  FN Record operator+(int i) const { return {first + i * TAPE_STRIDE}; }
};

// Every record starts with these. The method's own part follows.
enum { FROM, TO, KIND, HEADING };
constexpr real SKIPPED = 0, CONTINUED = 1, RESTARTED = 2;

struct Span {
  V t, h;     // both negative in a backward solve
  M restart;  // the lanes that cannot reuse the last step's final slope
};

// What is known of the gradient when a step is undone.
struct Pull {
  V end[D];    // the cotangent of the state at the step's end, and afterwards at its start
  V slope[D];  // likewise, of the slope that neighbouring steps share
  V dense[DENSE_ORDER + 1][D];  // sums of cotangent * theta^p over the saves inside the step
};
