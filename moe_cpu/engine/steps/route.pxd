from moe_cpu.engine.plan cimport Plan

# As GGUF's expert_gating_func numbers them.
cdef enum Gating:
    SOFTMAX = 1
    SIGMOID_GATE = 2
    SOFTMAX_OF_CHOSEN = 3
    SQRT_SOFTPLUS_GATE = 4

# How a token's logits become expert ids and weights. `Router` describes the fields.
ctypedef struct Selection:
    int experts
    int top_k  # must be the window's
    Gating gating
    bint on_logits
    const float* bias
    int groups
    int groups_used
    bint normalize
    float least_sum
    float scale

# Writes each token's ids and weights, best first. Where those two buffers are not arguments of the
# plan, they are given scratch memory.
cdef void add_route(
    Plan* plan, int logits, const Selection* selection, int ids, int weights
) noexcept nogil
# Replaces the one float that each token has in `values` by its sigmoid.
cdef void add_sigmoid(Plan* plan, int values) noexcept nogil
