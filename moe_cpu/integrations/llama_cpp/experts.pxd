from moe_cpu.engine.plan cimport Plan
from moe_cpu.engine.runner cimport Window
from moe_cpu.integrations.llama_cpp.ggml cimport Graph

# One plan for the experts block that starts with the MUL_MAT_ID at `first`. Returns the index
# after the block, or 0 if the nodes have any other form, or something else reads one of them.
cdef int plan_experts(const Graph* graph, int first, Plan* plan, Window* window) noexcept nogil
