from libc.stdint cimport int32_t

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

# What a token's id changes. An id of -1 marks an embedding of other media than text.
ctypedef struct TokenRouting:
    const int32_t* table  # the top_k experts of each id, in place of the best; or NULL
    const float* media_bias  # for id -1, in place of the selection's bias; or NULL

# Writes each token's ids and weights, best first. Where those two buffers are not arguments of the
# plan, they are given scratch memory.
cdef void add_route(
    Plan* plan, int logits, const Selection* selection, int ids, int weights
) noexcept nogil
# Likewise, where `token_ids` has an int32 for each token. The host checks that the table has them.
cdef void add_route_by_token(
    Plan* plan, int logits, const Selection* selection, int token_ids, const TokenRouting* by_token,
    int ids, int weights,
) noexcept nogil
# Routes to a second set of experts, one for every `group_size` of the first: slot by slot, to the
# id in `chosen` over `group_size`, weighted as the selection weighs that id. A token uses no more
# slots than that set has experts.
cdef void add_route_to_groups(
    Plan* plan, int logits, const Selection* selection, int chosen, int group_size,
    int ids, int weights,
) noexcept nogil
# Replaces the one float that each token has in `values` by its sigmoid.
cdef void add_sigmoid(Plan* plan, int values) noexcept nogil
