"""Recognises the nodes that llama.cpp's build_moe_ffn makes for the routed experts.

    projection = MUL_MAT_ID, then perhaps MUL by each expert's scale, then perhaps ADD_ID of a bias
    activation = GLU of two projections or of two views of one, or SQR of the RELU of a projection
    result     = the ADDs of a VIEW for each slot of MUL(the activation's projection, the weights)

They are parsed backwards from the result.
"""
from libc.stdint cimport int64_t
from libc.string cimport memset

from moe_cpu.engine.interface cimport (
    DOWN_PART,
    GATE_PART,
    GELU,
    RELU,
    RELU_SQUARED,
    SILU,
    SILU_CLAMP_BEFORE,
    SILU_OAI,
    UP_PART,
    Activation,
    Buffer,
    ExpertSet,
    Matrix,
    add_experts,
    begin_plan,
)
from moe_cpu.integrations.llama_cpp.ggml cimport *
from moe_cpu.integrations.llama_cpp.matmuls cimport begin_window, slot_rows, takes_matmul_id

cdef enum:
    MAX_SLOTS = 64
    MAX_OTHER_NODES = 32  # beside the views and additions of slots

ctypedef struct Block:
    const Node* ids
    const Node* nodes[2 * MAX_SLOTS + MAX_OTHER_NODES]  # that the plan replaces; the result first
    int count


cdef inline bint contains(const Block* block, const Node* node) noexcept nogil:
    cdef int index
    for index in range(block.count):
        if block.nodes[index] == node:
            return True
    return False


cdef bint take(Block* block, const Node* node, Operation operation) noexcept nogil:
    """Adds the node to the block if it has this operation."""
    if operation_of(node) != operation or node.type != build.f32:
        return False
    if not contains(block, node):
        block.nodes[block.count] = node
        block.count += 1
    return True


cdef inline bint is_float_table(const Node* node, int64_t columns, int64_t rows) noexcept nogil:
    return (
        operation_of(node) == LEAF and node.type == build.f32 and node.nb[0] == 4
        and node.ne[0] == columns and node.ne[1] == rows and node.ne[2] * node.ne[3] == 1
    )


cdef const Node* take_scales(Block* block, const Node* rows) noexcept nogil:
    """The table that GET_ROWS(REPEAT(RESHAPE(table)), ids) reads, or NULL."""
    if not (
        take(block, rows, GET_ROWS) and rows.src[1] == block.ids and rows.ne[0] == 1
        and take(block, rows.src[0], REPEAT) and take(block, rows.src[0].src[0], RESHAPE)
        and rows.src[0].src[0].ne[1] == rows.src[0].ne[1]
    ):
        return NULL
    return rows.src[0].src[0].src[0]


cdef const Node* take_projection(Block* block, const Node* node, Matrix* matrix) noexcept nogil:
    """Returns the projection's input, or NULL."""
    cdef const Node* bias = NULL
    cdef const Node* scales = NULL
    if take(block, node, ADD_ID):
        if node.src[2] != block.ids:
            return NULL
        bias, node = node.src[1], node.src[0]
    if take(block, node, MUL):
        scales, node = take_scales(block, node.src[1]), node.src[0]
        if scales == NULL:
            return NULL
    if not (
        take(block, node, MUL_MAT_ID) and takes_matmul_id(node, matrix) and node.src[2] == block.ids
        and (bias == NULL or is_float_table(bias, matrix.rows, matrix.experts))
        and (scales == NULL or is_float_table(scales, matrix.experts, 1))
    ):
        return NULL
    if bias:
        matrix.bias, matrix.bias_stride = <float*>bias.data, bias.nb[1] // 4
    if scales:
        matrix.scale = <float*>scales.data
    return node.src[1]


cdef const Node* take_half(Block* block, const Node* node, Matrix* matrix) noexcept nogil:
    """A projection, or a view of some of its rows."""
    if not take(block, node, VIEW):
        return take_projection(block, node, matrix)
    cdef const Node* whole = node.src[0]
    cdef const Node* x = take_projection(block, whole, matrix)
    cdef size_t first = node.view_offs // 4
    if (
        x == NULL or node.view_src != whole or node.view_offs % 4 or node.ne[3] != 1
        or first + node.ne[0] > <size_t>whole.ne[0]
        or node.ne[1] != whole.ne[1] or node.ne[2] != whole.ne[2]
        or node.nb[1] != whole.nb[1] or node.nb[2] != whole.nb[2]
    ):
        return NULL
    matrix.rows = node.ne[0]
    matrix.data += first * matrix.row_stride
    if matrix.bias:
        matrix.bias += first
    return x


cdef bint read_glu(const Node* node, Activation* activation) noexcept nogil:
    if not 0 <= node.op_params[0] < MAX_OPERATIONS or node.op_params[1] or node.src[1] == NULL:
        return False
    cdef GluKind kind = build.glu_kinds[node.op_params[0]]
    cdef float slope = (<float*>node.op_params)[2], limit = (<float*>node.op_params)[3]
    activation[0] = Activation(
        GELU if kind == GEGLU else RELU if kind == REGLU else SILU_OAI if kind == SWIGLU_OAI
        else SILU_CLAMP_BEFORE if kind == SWIGLU_CLAMP else SILU,
        limit,
        limit,
    )
    return kind != OTHER_GLU and slope == (<float>1.702 if kind == SWIGLU_OAI else 0)


cdef const Node* take_activation(Block* block, const Node* node, ExpertSet* experts) noexcept nogil:
    """Returns the experts' input, or NULL."""
    cdef Matrix* matrices = experts.matrices
    cdef const Node* x
    if take(block, node, SQR):
        experts.activation = Activation(RELU_SQUARED, 0, 0)
        if take(block, node.src[0], UNARY) and node.src[0].op_params[0] == build.relu:
            return take_projection(block, node.src[0].src[0], matrices + <int>UP_PART)
    elif take(block, node, GLU) and read_glu(node, &experts.activation):
        x = take_half(block, node.src[0], matrices + <int>GATE_PART)
        if (
            x == take_half(block, node.src[1], matrices + <int>UP_PART)
            and matrices[<int>GATE_PART].experts == matrices[<int>UP_PART].experts
        ):
            return x
    return NULL


cdef bint take_slot(Block* block, const Node* view, const Node* slots, int slot) noexcept nogil:
    return (
        take(block, view, VIEW) and view.src[0] == slots and view.view_src == slots
        and view.view_offs == slot * slots.nb[1] and view.nb[1] == slots.nb[2]
        and view.ne[0] == slots.ne[0] and view.ne[1] == slots.ne[2] and view.ne[2] * view.ne[3] == 1
    )


cdef const Node* take_sum(Block* block, const Node* node) noexcept nogil:
    """Returns the node whose slots are added up, or NULL."""
    cdef int slot, last = block.ids.ne[0] - 1
    if not take(block, node, ADD if last else CONT):
        return NULL
    cdef const Node* slots = node.src[1 if last else 0].view_src
    if slots == NULL or slots.ne[1] != last + 1:
        return NULL
    for slot in range(last, 0, -1):
        if not (take(block, node, ADD) and take_slot(block, node.src[1], slots, slot)):
            return NULL
        node = node.src[0]
    return slots if take_slot(block, node if last else node.src[0], slots, 0) else NULL


cdef int index_of_result(const Graph* graph, int first, int slots) noexcept nogil:
    """The block's first ADD begins the sum, since a bias is added by ADD_ID. Or else 0."""
    cdef int index, wanted = max(1, slots - 1)
    for index in range(first, min(first + 2 * slots + MAX_OTHER_NODES, graph.n_nodes)):
        wanted -= operation_of(graph.nodes[index]) == (ADD if slots > 1 else CONT)
        if wanted == 0:
            return index
    return 0


cdef bint is_private(const Graph* graph, const Block* block, int first, int last) noexcept nogil:
    """Whether the block is all the work from `first` to `last`, and only its result is read."""
    cdef const Node* node
    cdef int index, source, uses, outside_uses = 0, computed = 0
    for index in range(block.count):
        node = block.nodes[index]
        computed += is_computed(node)
        if index:
            uses = use_count(graph, node)
            if uses < 0 or node.flags & FLAG_OUTPUT or not node.flags & FLAG_COMPUTE:
                return False
            outside_uses += uses
        for source in range(MAX_SOURCES):
            outside_uses -= node.src[source] != NULL and contains(block, node.src[source])
    for index in range(first, last + 1):
        if is_computed(graph.nodes[index]):
            if not contains(block, graph.nodes[index]):
                return False
            computed -= 1
    return outside_uses == 0 and computed == 0


cdef int plan_experts(const Graph* graph, int first, Plan* plan, Window* window) noexcept nogil:
    cdef Block block
    cdef ExpertSet experts
    cdef const Node* ids = graph.nodes[first].src[2]
    cdef int last = index_of_result(graph, first, ids.ne[0]) if ids.ne[0] <= MAX_SLOTS else 0
    if last == 0:
        return 0
    block.ids, block.count = ids, 0
    cdef const Node* result = graph.nodes[last]
    cdef const Node* weighted = take_sum(&block, result)
    if weighted == NULL or not take(&block, weighted, MUL) or not is_computed(result):
        return 0
    memset(&experts, 0, sizeof(experts))
    cdef const Node* weights = weighted.src[1]
    cdef const Node* x = take_projection(&block, weighted.src[0], &experts.matrices[<int>DOWN_PART])
    if x:
        x = take_activation(&block, x, &experts)
    if (
        x == NULL or x.ne[1] != 1 or result.nb[0] != 4
        or experts.matrices[<int>DOWN_PART].experts != experts.matrices[<int>UP_PART].experts
        or weights.type != build.f32 or weights.ne[0] != 1 or weights.ne[1] != ids.ne[0]
        or weights.ne[2] != ids.ne[1] or (weights.nb[1] != 4 and weights.ne[1] > 1)
        or contains(&block, weights) or not is_private(graph, &block, first, last)
    ):
        return 0
    # The result may lie over x, the ids or the weights. The plan is done with them by then.
    begin_plan(plan, 4)
    experts.ids, experts.weights = 1, 2
    add_experts(plan, 0, &experts, 1, 3)
    begin_window(window, plan, ids.ne[1], ids.ne[0])
    window.arguments[0], window.arguments[1] = slot_rows(x), Buffer(ids.data, ids.nb[1], 0)
    window.arguments[2] = slot_rows(weights)
    window.arguments[3] = Buffer(result.data, result.nb[1], 0)
    return last + 1
