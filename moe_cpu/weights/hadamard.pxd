# out = H (signs * values) for each `block` values, where H is Sylvester's Hadamard matrix over
# sqrt(block). `signs` may be NULL, and `out` may be `values`.
cdef void rotate(
    const float* values, const float* signs, float* out, int width, int block
) noexcept nogil
