"""Plans for MUL_MAT and MUL_MAT_ID nodes. matmuls.pxd has the interface."""
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memmove, memset

from moe_cpu.engine.interface cimport (
    Format,
    add_prepare,
    add_project,
    add_project_by_expert,
    begin_plan,
    row_size,
)
from moe_cpu.integrations.llama_cpp.ggml cimport *

cdef enum:
    MAX_SIZE = 1 << 24  # of any axis, as for our own tensors
    MAX_TOGETHER = 8  # matmuls in one plan
    LOOK_AHEAD = 32  # nodes, for another matmul of the same input
    # Words of op_params. Both precisions only allow a backend to be coarser than ggml's CPU.
    ACCUMULATOR_PRECISION = 0
    INPUT_PRECISION = 3

# Several axes of a node, taken as one.
ctypedef struct Axis:
    int64_t size  # 0 if they are not evenly spaced
    size_t stride


cdef Axis merge_axes(const Node* node, int first) noexcept nogil:
    cdef Axis merged = Axis(1, node.nb[first])
    cdef int axis
    for axis in range(first, 4):
        if merged.size == 1:
            merged = Axis(node.ne[axis], node.nb[axis])
        elif node.ne[axis] > 1:
            merged.size *= node.ne[axis] if node.nb[axis] == merged.size * merged.stride else 0
    return merged if merged.size <= MAX_SIZE else Axis(0, 0)


cdef inline bint has_float_rows(const Node* node) noexcept nogil:
    return node.type == build.f32 and node.nb[0] == 4 and max(node.ne[0], node.ne[1]) <= MAX_SIZE


cdef bint is_ordinary(const Node* node, int sources) noexcept nogil:
    """A hint, or any setting or source that we do not know, may change what a node means."""
    cdef int index
    for index in range(OPERATION_WORDS):
        if node.op_params[index] and index != ACCUMULATOR_PRECISION and index != INPUT_PRECISION:
            return False
    for index in range(sources, MAX_SOURCES):
        if node.src[index]:
            return False
    return has_float_rows(node) and has_float_rows(node.src[1]) and node.nb[1] % 4 == 0


cdef inline const Node* owner_of(const Node* node) noexcept nogil:
    return <const Node*>node.view_src if node.view_src else node


cdef bint read_matrix(const Node* weights, Matrix* matrix) noexcept nogil:
    """Repacked weights have an `extra`, or a buffer that is not host memory."""
    cdef const Format* format = format_of(weights)
    cdef const Node* owner = owner_of(weights)
    cdef Axis experts = merge_axes(weights, 2)
    if (
        format == NULL or experts.size == 0 or owner.extra
        or (owner.buffer and not build.buffer_is_host(owner.buffer))
        or not 0 < weights.ne[0] <= MAX_SIZE or weights.ne[1] > MAX_SIZE
        or weights.nb[0] != type_size(weights)
    ):
        return False
    cdef size_t size = row_size(&format.coding, weights.ne[0])
    memset(matrix, 0, sizeof(Matrix))
    matrix.format, matrix.data = format[0], <uint8_t*>weights.data
    matrix.experts, matrix.rows, matrix.width = experts.size, weights.ne[1], weights.ne[0]
    matrix.expert_stride = experts.stride
    matrix.row_stride = weights.nb[1] if matrix.rows > 1 else size
    return matrix.row_stride >= size


cdef bint read_matmul(const Node* node, Matrix* matrix) noexcept nogil:
    if operation_of(node) != MUL_MAT:
        return False
    cdef const Node* weights = node.src[0]
    cdef const Node* x = node.src[1]
    cdef void* buffer = owner_of(weights).buffer
    return (
        buffer != NULL and build.buffer_usage(buffer) == USAGE_WEIGHTS
        and is_ordinary(node, 2) and read_matrix(weights, matrix)
        and merge_axes(x, 2).size != 0 and merge_axes(node, 2).size != 0
        and (weights.ne[3] == x.ne[3] or weights.ne[2] == 1)  # each matrix takes one run of rows
    )


cdef bint takes_matmul(const Node* node) noexcept nogil:
    cdef Matrix matrix
    return read_matmul(node, &matrix)


cdef inline Buffer rows_of(const Node* node, bint all_are_tokens) noexcept nogil:
    if all_are_tokens:
        return Buffer(node.data, merge_axes(node, 1).stride, 0)
    return Buffer(node.data, node.nb[1], merge_axes(node, 2).stride)


cdef inline bint is_flat(const Node* node, const Matrix* matrix) noexcept nogil:
    """Whether all the input's rows can be tokens of one matrix."""
    return (
        matrix.experts == 1 and merge_axes(node, 1).size != 0
        and merge_axes(node.src[1], 1).size != 0
    )


cdef int plan_matmuls(
    const Graph* graph, int first, bint fuse, Plan* plan, Window* window
) noexcept nogil:
    cdef Matrix matrices[MAX_TOGETHER]
    cdef const Node* node = graph.nodes[first]
    cdef const Node* x = node.src[1]
    cdef int index, count = 1, end = first + 1
    if not read_matmul(node, matrices):
        return 0
    cdef bint flat = is_flat(node, matrices)
    window.arguments[0], window.arguments[1] = rows_of(x, flat), rows_of(node, flat)
    for index in range(end, graph.n_nodes if fuse else 0):
        node = graph.nodes[index]
        if not is_computed(node):
            continue
        if (
            count == MAX_TOGETHER or node.src[1] != x or not read_matmul(node, matrices + count)
            or is_flat(node, matrices + count) != flat
        ):
            break
        count += 1
        window.arguments[count], end = rows_of(node, flat), index + 1
    cdef int rows = 1 if flat else merge_axes(x, 2).size
    begin_plan(plan, 1 + count)
    for index in range(count):  # all first, so that the products run together
        add_prepare(plan, 0, rows, matrices + index)
    for index in range(count):
        add_project(plan, 0, rows, matrices + index, 1 + index)
    begin_window(window, plan, merge_axes(x, 1).size if flat else x.ne[1], 0)
    return end


cdef void gather_matmuls(Graph* graph) noexcept nogil:
    cdef Node** nodes = graph.nodes
    cdef Node* node
    cdef const Node* x
    cdef int index, last = 0
    while last < graph.n_nodes:
        if takes_matmul(nodes[last]):
            x = nodes[last].src[1]
            for index in range(last + 1, min(last + LOOK_AHEAD, graph.n_nodes)):
                node = nodes[index]
                if is_computed(node) and node.view_src == owner_of(x):  # it changes the input
                    break
                if node.src[1] == x and operation_of(node.src[0]) == LEAF and takes_matmul(node):
                    last += 1
                    memmove(nodes + last + 1, nodes + last, (index - last) * sizeof(Node*))
                    nodes[last] = node
        last += 1


cdef bint takes_matmul_id(const Node* node, Matrix* matrix) noexcept nogil:
    if operation_of(node) != MUL_MAT_ID:
        return False
    cdef const Node* ids = node.src[2]
    return (
        is_ordinary(node, 3) and read_matrix(node.src[0], matrix)
        and ids.type == build.i32 and ids.nb[0] == 4 and ids.ne[0] * ids.ne[1] < 1 << 30
    )


cdef bint plan_matmul_id(const Node* node, Plan* plan, Window* window) noexcept nogil:
    cdef Matrix matrix
    if not takes_matmul_id(node, &matrix):
        return False
    cdef const Node* x = node.src[1]
    cdef const Node* ids = node.src[2]
    begin_plan(plan, 3)
    add_project_by_expert(plan, 0, x.ne[1], &matrix, 1, 2)
    begin_window(window, plan, ids.ne[1], ids.ne[0])
    window.arguments[0], window.arguments[2] = slot_rows(x), slot_rows(node)
    window.arguments[1] = Buffer(ids.data, ids.nb[1], 0)
    return True


cdef void clear_skipped_slots(const Node* node) noexcept nogil:
    cdef const Node* ids = node.src[2]
    cdef int64_t token, slot
    for token in range(ids.ne[1]):
        for slot in range(ids.ne[0]):
            if (<int32_t*>(ids.data + token * ids.nb[1]))[slot] == -1:
                memset(node.data + token * node.nb[2] + slot * node.nb[1], 0, 4 * node.ne[0])
