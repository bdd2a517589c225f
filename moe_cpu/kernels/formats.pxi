# The table of formats. A row builds a decoder's kernels, and registers them under the ggml name.
# Coding(block_weights, block_bytes, span, zero, largest, has_minimum, order, row_header_bytes)
# Codes with a zero of 128 are signed bytes, xored with SIGN_FLIP.
cdef dict KERNEL_ADDRESSES = {}

cdef void register(str name, Kernel kernel):
    KERNEL_ADDRESSES[name] = <size_t>kernel

cdef void F32(const Call* call) noexcept nogil:
    run_format(call, decode_f32, Coding(16, 64, 8, 0, 0, False, NATURAL, 0))
register("F32", F32)

cdef void F16(const Call* call) noexcept nogil:
    run_format(call, decode_f16, Coding(16, 32, 8, 0, 0, False, NATURAL, 0))
register("F16", F16)

cdef void BF16(const Call* call) noexcept nogil:
    run_format(call, decode_bf16, Coding(16, 32, 8, 0, 0, False, NATURAL, 0))
register("BF16", BF16)

cdef void Q1_0(const Call* call) noexcept nogil:
    run_format(call, decode_q1_0, Coding(128, 18, 32, 1, 2, False, PLANES_OF_8, 0))
register("Q1_0", Q1_0)

cdef void Q2_0(const Call* call) noexcept nogil:
    run_format(call, decode_q2_0, Coding(64, 18, 32, 1, 3, False, PLANES_OF_4, 0))
register("Q2_0", Q2_0)

cdef void PQ2_0(const Call* call) noexcept nogil:
    run_format(call, decode_pq2_0, Coding(128, 34, 32, 1, 3, False, PLANES_OF_4, 0))
register("PQ2_0", PQ2_0)

cdef void Q4_0(const Call* call) noexcept nogil:
    run_format(call, decode_q4_0, Coding(32, 18, 32, 8, 15, False, NATURAL, 0))
register("Q4_0", Q4_0)

cdef void Q4_1(const Call* call) noexcept nogil:
    run_format(call, decode_q4_1, Coding(32, 20, 32, 0, 15, True, NATURAL, 0))
register("Q4_1", Q4_1)

cdef void Q5_0(const Call* call) noexcept nogil:
    run_format(call, decode_q5_0, Coding(32, 22, 32, 16, 31, False, NATURAL, 0))
register("Q5_0", Q5_0)

cdef void Q5_1(const Call* call) noexcept nogil:
    run_format(call, decode_q5_1, Coding(32, 24, 32, 0, 31, True, NATURAL, 0))
register("Q5_1", Q5_1)

cdef void Q8_0(const Call* call) noexcept nogil:
    run_format(call, decode_q8_0, Coding(32, 34, 32, 128, 255, False, NATURAL, 0))
register("Q8_0", Q8_0)

cdef void IQ4_NL(const Call* call) noexcept nogil:
    run_format(call, decode_iq4_nl, Coding(32, 18, 32, 128, 255, False, NATURAL, 0))
register("IQ4_NL", IQ4_NL)

cdef void MXFP4(const Call* call) noexcept nogil:
    run_format(call, decode_mxfp4, Coding(32, 17, 32, 12, 24, False, NATURAL, 0))
register("MXFP4", MXFP4)

cdef void NVFP4(const Call* call) noexcept nogil:
    run_format(call, decode_nvfp4, Coding(64, 36, 16, 12, 24, False, NATURAL, 0))
register("NVFP4", NVFP4)

cdef void TQ1_0(const Call* call) noexcept nogil:
    run_format(call, decode_tq1_0, Coding(256, 54, 32, 1, 2, False, NATURAL, 0))
register("TQ1_0", TQ1_0)

cdef void TQ2_0(const Call* call) noexcept nogil:
    run_format(call, decode_tq2_0, Coding(256, 66, 32, 1, 3, False, NATURAL, 0))
register("TQ2_0", TQ2_0)

cdef void Q2_K(const Call* call) noexcept nogil:
    run_format(call, decode_q2_k, Coding(256, 84, 16, 0, 12, True, NATURAL, 0))
register("Q2_K", Q2_K)

cdef void Q3_K(const Call* call) noexcept nogil:
    run_format(call, decode_q3_k, Coding(256, 110, 16, 4, 7, False, NATURAL, 0))
register("Q3_K", Q3_K)

cdef void Q4_K(const Call* call) noexcept nogil:
    run_format(call, decode_q4_k, Coding(256, 144, 32, 0, 15, True, NATURAL, 0))
register("Q4_K", Q4_K)

cdef void Q5_K(const Call* call) noexcept nogil:
    run_format(call, decode_q5_k, Coding(256, 176, 32, 0, 31, True, NATURAL, 0))
register("Q5_K", Q5_K)

cdef void Q6_K(const Call* call) noexcept nogil:
    run_format(call, decode_q6_k, Coding(256, 210, 16, 32, 63, False, NATURAL, 0))
register("Q6_K", Q6_K)

cdef void IQ4_XS(const Call* call) noexcept nogil:
    run_format(call, decode_iq4_xs, Coding(256, 136, 32, 128, 255, False, NATURAL, 0))
register("IQ4_XS", IQ4_XS)

cdef void IQ1_S(const Call* call) noexcept nogil:
    run_format(call, decode_iq1_s, Coding(256, 50, 32, 1, 2, True, BY_FOURS, 0))
register("IQ1_S", IQ1_S)

cdef void IQ1_M(const Call* call) noexcept nogil:
    run_format(call, decode_iq1_m, Coding(256, 56, 16, 9, 18, False, BY_FOURS, 0))
register("IQ1_M", IQ1_M)

cdef void IQ2_XXS(const Call* call) noexcept nogil:
    run_format(call, decode_iq2_xxs, Coding(256, 66, 32, 43, 86, False, BY_FOURS, 0))
register("IQ2_XXS", IQ2_XXS)

cdef void IQ2_XS(const Call* call) noexcept nogil:
    run_format(call, decode_iq2_xs, Coding(256, 74, 16, 43, 86, False, BY_FOURS, 0))
register("IQ2_XS", IQ2_XS)

cdef void IQ2_S(const Call* call) noexcept nogil:
    run_format(call, decode_iq2_s, Coding(256, 82, 16, 43, 86, False, BY_FOURS, 0))
register("IQ2_S", IQ2_S)

cdef void IQ3_XXS(const Call* call) noexcept nogil:
    run_format(call, decode_iq3_xxs, Coding(256, 98, 32, 62, 124, False, BY_TWOS, 0))
register("IQ3_XXS", IQ3_XXS)

cdef void IQ3_S(const Call* call) noexcept nogil:
    run_format(call, decode_iq3_s, Coding(256, 110, 32, 15, 30, False, BY_TWOS, 0))
register("IQ3_S", IQ3_S)

cdef void F8_E4M3(const Call* call) noexcept nogil:
    run_format(call, decode_f8_e4m3, Coding(32, 32, 8, 0, 0, False, NATURAL, 0))
register("F8_E4M3", F8_E4M3)

cdef void Q6_0(const Call* call) noexcept nogil:
    run_format(call, decode_q6_0, Coding(32, 26, 32, 32, 63, False, NATURAL, 0))
register("Q6_0", Q6_0)

cdef void IQ2_K(const Call* call) noexcept nogil:
    run_format(call, decode_iq2_k, Coding(256, 76, 16, 31, 53, False, NATURAL, 0))
register("IQ2_K", IQ2_K)

cdef void IQ3_K(const Call* call) noexcept nogil:
    run_format(call, decode_iq3_k, Coding(256, 110, 16, 63, 114, False, NATURAL, 0))
register("IQ3_K", IQ3_K)

cdef void IQ4_K(const Call* call) noexcept nogil:
    run_format(call, decode_iq4_k, Coding(256, 144, 16, 128, 255, False, NATURAL, 0))
register("IQ4_K", IQ4_K)

cdef void IQ5_K(const Call* call) noexcept nogil:
    run_format(call, decode_iq5_k, Coding(256, 176, 16, 128, 255, False, NATURAL, 0))
register("IQ5_K", IQ5_K)

cdef void IQ6_K(const Call* call) noexcept nogil:
    run_format(call, decode_iq6_k, Coding(256, 212, 16, 128, 255, False, NATURAL, 0))
register("IQ6_K", IQ6_K)

cdef void IQ2_KS(const Call* call) noexcept nogil:
    run_format(call, decode_iq2_ks, Coding(256, 70, 32, 31, 53, False, NATURAL, 2))
register("IQ2_KS", IQ2_KS)

cdef void IQ3_KS(const Call* call) noexcept nogil:
    run_format(call, decode_iq3_ks, Coding(256, 102, 32, 63, 114, False, NATURAL, 2))
register("IQ3_KS", IQ3_KS)

cdef void IQ4_KS(const Call* call) noexcept nogil:
    run_format(call, decode_iq4_ks, Coding(256, 136, 32, 128, 255, False, NATURAL, 4))
register("IQ4_KS", IQ4_KS)

cdef void IQ5_KS(const Call* call) noexcept nogil:
    run_format(call, decode_iq5_ks, Coding(256, 168, 32, 128, 255, False, NATURAL, 4))
register("IQ5_KS", IQ5_KS)

cdef void IQ4_KSS(const Call* call) noexcept nogil:
    run_format(call, decode_iq4_kss, Coding(256, 128, 32, 128, 255, False, NATURAL, 4))
register("IQ4_KSS", IQ4_KSS)

cdef void IQ2_KL(const Call* call) noexcept nogil:
    run_format(call, decode_iq2_kl, Coding(256, 86, 32, 63, 110, False, ALTERNATING, 2))
register("IQ2_KL", IQ2_KL)

cdef void IQ1_KT(const Call* call) noexcept nogil:
    run_format(call, decode_iq1_kt, Coding(256, 56, 32, 128, 255, False, NATURAL, 4))
register("IQ1_KT", IQ1_KT)

cdef void IQ2_KT(const Call* call) noexcept nogil:
    run_format(call, decode_iq2_kt, Coding(256, 68, 32, 128, 255, False, NATURAL, 4))
register("IQ2_KT", IQ2_KT)

cdef void IQ3_KT(const Call* call) noexcept nogil:
    run_format(call, decode_iq3_kt, Coding(256, 100, 32, 128, 255, False, NATURAL, 4))
register("IQ3_KT", IQ3_KT)

cdef void IQ4_KT(const Call* call) noexcept nogil:
    run_format(call, decode_iq4_kt, Coding(256, 128, 32, 128, 255, False, NATURAL, 4))
register("IQ4_KT", IQ4_KT)
