# Follows the life of llama.cpp's mapped weights, so that experts that do not fit are streamed.
from moe_cpu.engine.plan cimport Status
from moe_cpu.integrations.llama_cpp.ggml cimport Node

ctypedef char (*IsNuma)() noexcept nogil

# For the weights of each MUL_MAT_ID. Only the first of a buffer takes the GIL.
cdef void follow_experts(const Node* weights) noexcept nogil
# What llama.cpp asks before it maps a file: where the answer is yes, it does not prefetch it.
cdef IsNuma wrap_is_numa(IsNuma original) noexcept nogil
# Once llama.cpp has mapped a model's files, and before it reads them.
cdef void on_weights_mapped() noexcept nogil
cdef void explain(Status status) noexcept nogil
