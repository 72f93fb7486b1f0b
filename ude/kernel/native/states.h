// How the NS states lie in a kernel's arrays. As a rule each has an entry of its own. A FIELD is a
// spread vector, whose last entry is padded with zeros. A tangent follows its states.

constexpr int DC = FIELD ? PER(NS) : NS, D = COPIES * DC;

#if FIELD
// These join what a loop over the states has gathered in each lane.
FN V summed(V x) { return total(x); }
FN V highest(V x) { return -lowest(-x); }
FN M anywhere(M m) { return highest(keep(m, all(real(1)))) > 0; }

FN void read_states(V* to, int, const real* from, real padding = 0) { read_vector<NS>(to, from, padding); }
FN void add_states(V* to, int, const real* from) { STATES(d, DC) to[d] += entry<NS, 1>(from, d); }
FN void write_states(real* to, int, const V* from) { write_vector<NS>(to, from); }
#else
FN V summed(V x) { return x; }
FN V highest(V x) { return x; }
FN M anywhere(M m) { return m; }

FN void read_states(V* to, int l, const real* from, real = 0) { STATES(d, DC) LANE(to[d], l) = from[d]; }
FN void add_states(V* to, int l, const real* from) { STATES(d, DC) LANE(to[d], l) += from[d]; }
FN void write_states(real* to, int l, const V* from) {
  if (leader()) STATES(d, DC) to[d] = LANE(from[d], l);
}
#endif
