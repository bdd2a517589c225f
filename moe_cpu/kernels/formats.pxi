# The table of formats. `api` exports each row under its ggml name, which is how it is found.
# Coding(block_weights, block_bytes, span, zero, largest, has_minimum, order)
# Codes with a zero of 128 are signed bytes, xored with SIGN_FLIP.

cdef api void F32(const Call* call) noexcept nogil:
    serve(call, decode_f32, Coding(16, 64, 8, 0, 0, False, NATURAL))

cdef api void F16(const Call* call) noexcept nogil:
    serve(call, decode_f16, Coding(16, 32, 8, 0, 0, False, NATURAL))

cdef api void BF16(const Call* call) noexcept nogil:
    serve(call, decode_bf16, Coding(16, 32, 8, 0, 0, False, NATURAL))

cdef api void Q1_0(const Call* call) noexcept nogil:
    serve(call, decode_q1_0, Coding(128, 18, 32, 1, 2, False, PLANES_OF_8))

cdef api void Q2_0(const Call* call) noexcept nogil:
    serve(call, decode_q2_0, Coding(64, 18, 32, 1, 3, False, PLANES_OF_4))

cdef api void PQ2_0(const Call* call) noexcept nogil:
    serve(call, decode_pq2_0, Coding(128, 34, 32, 1, 3, False, PLANES_OF_4))

cdef api void Q4_0(const Call* call) noexcept nogil:
    serve(call, decode_q4_0, Coding(32, 18, 32, 8, 15, False, NATURAL))

cdef api void Q4_1(const Call* call) noexcept nogil:
    serve(call, decode_q4_1, Coding(32, 20, 32, 0, 15, True, NATURAL))

cdef api void Q5_0(const Call* call) noexcept nogil:
    serve(call, decode_q5_0, Coding(32, 22, 32, 16, 31, False, NATURAL))

cdef api void Q5_1(const Call* call) noexcept nogil:
    serve(call, decode_q5_1, Coding(32, 24, 32, 0, 31, True, NATURAL))

cdef api void Q8_0(const Call* call) noexcept nogil:
    serve(call, decode_q8_0, Coding(32, 34, 32, 128, 255, False, NATURAL))

cdef api void IQ4_NL(const Call* call) noexcept nogil:
    serve(call, decode_iq4_nl, Coding(32, 18, 32, 128, 255, False, NATURAL))

cdef api void MXFP4(const Call* call) noexcept nogil:
    serve(call, decode_mxfp4, Coding(32, 17, 32, 12, 24, False, NATURAL))

cdef api void NVFP4(const Call* call) noexcept nogil:
    serve(call, decode_nvfp4, Coding(64, 36, 16, 12, 24, False, NATURAL))

cdef api void TQ1_0(const Call* call) noexcept nogil:
    serve(call, decode_tq1_0, Coding(256, 54, 32, 1, 2, False, NATURAL))

cdef api void TQ2_0(const Call* call) noexcept nogil:
    serve(call, decode_tq2_0, Coding(256, 66, 32, 1, 3, False, NATURAL))

cdef api void Q2_K(const Call* call) noexcept nogil:
    serve(call, decode_q2_k, Coding(256, 84, 16, 0, 12, True, NATURAL))

cdef api void Q3_K(const Call* call) noexcept nogil:
    serve(call, decode_q3_k, Coding(256, 110, 16, 4, 7, False, NATURAL))

cdef api void Q4_K(const Call* call) noexcept nogil:
    serve(call, decode_q4_k, Coding(256, 144, 32, 0, 15, True, NATURAL))

cdef api void Q5_K(const Call* call) noexcept nogil:
    serve(call, decode_q5_k, Coding(256, 176, 32, 0, 31, True, NATURAL))

cdef api void Q6_K(const Call* call) noexcept nogil:
    serve(call, decode_q6_k, Coding(256, 210, 16, 32, 63, False, NATURAL))

cdef api void IQ4_XS(const Call* call) noexcept nogil:
    serve(call, decode_iq4_xs, Coding(256, 136, 32, 128, 255, False, NATURAL))

cdef api void IQ1_S(const Call* call) noexcept nogil:
    serve(call, decode_iq1_s, Coding(256, 50, 32, 1, 2, True, BY_FOURS))

cdef api void IQ1_M(const Call* call) noexcept nogil:
    serve(call, decode_iq1_m, Coding(256, 56, 16, 9, 18, False, BY_FOURS))

cdef api void IQ2_XXS(const Call* call) noexcept nogil:
    serve(call, decode_iq2_xxs, Coding(256, 66, 32, 43, 86, False, BY_FOURS))

cdef api void IQ2_XS(const Call* call) noexcept nogil:
    serve(call, decode_iq2_xs, Coding(256, 74, 16, 43, 86, False, BY_FOURS))

cdef api void IQ2_S(const Call* call) noexcept nogil:
    serve(call, decode_iq2_s, Coding(256, 82, 16, 43, 86, False, BY_FOURS))

cdef api void IQ3_XXS(const Call* call) noexcept nogil:
    serve(call, decode_iq3_xxs, Coding(256, 98, 32, 62, 124, False, BY_TWOS))

cdef api void IQ3_S(const Call* call) noexcept nogil:
    serve(call, decode_iq3_s, Coding(256, 110, 32, 15, 30, False, BY_TWOS))
