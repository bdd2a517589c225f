/* Four floats, which every baseline CPU has a register for. A pointer to them needs no alignment. */
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

static inline quad quad_of(float a, float b, float c, float d) { return (quad){a, b, c, d}; }
static inline quad swap_neighbours(quad v) { return (quad){v[1], v[0], v[3], v[2]}; }
static inline quad swap_halves(quad v) { return (quad){v[2], v[3], v[0], v[1]}; }
