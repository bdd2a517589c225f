from moe_cpu.engine.plan cimport Plan
from moe_cpu.engine.runner cimport Window
from moe_cpu.integrations.llama_cpp.ggml cimport Node

# The plan for a FLASH_ATTN_EXT node. False if it has a form that is left to ggml.
cdef bint plan_attention(const Node* node, Plan* plan, Window* window) noexcept nogil
