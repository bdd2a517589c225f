# Turns ggml's matmul nodes into plans. A function that returns False or 0 leaves them to ggml.
from moe_cpu.engine.plan cimport Buffer, Matrix, Plan
from moe_cpu.engine.runner cimport Window
from moe_cpu.integrations.llama_cpp.ggml cimport Graph, Node

# Whether we run this MUL_MAT. It reads no data, so it may be asked before nodes are allocated.
cdef bint takes_matmul(const Node* node) noexcept nogil
# The MUL_MAT at `first` and those right after it that read the same input. Returns the next index.
cdef int plan_matmuls(const Graph* graph, int first, bint fuse, Plan*, Window*) noexcept nogil
# Moves each matmul up to an earlier one of the same input, before the graph is allocated.
cdef void gather_matmuls(Graph* graph) noexcept nogil

# Fills in `matrix` if we run this MUL_MAT_ID.
cdef bint takes_matmul_id(const Node* node, Matrix* matrix) noexcept nogil
cdef bint plan_matmul_id(const Node* node, Plan*, Window*) noexcept nogil
# ggml gives zeros for a slot whose id is -1, and our step leaves such a row alone.
cdef void clear_skipped_slots(const Node* node) noexcept nogil


cdef inline void begin_window(Window* window, Plan* plan, int tokens, int top_k) noexcept nogil:
    window.plan, window.tokens, window.top_k, window.cancelled = plan, tokens, top_k, 0


cdef inline Buffer slot_rows(const Node* node) noexcept nogil:
    """Of a node that is (tokens, slots, values)."""
    return Buffer(node.data, node.nb[2], node.nb[1])
