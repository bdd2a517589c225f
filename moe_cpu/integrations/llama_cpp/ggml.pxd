# What we know of ggml: its structs as backend APIs 2 and 3 lay them out, and what we look up by
# name, since enum values move between builds. `bind` checks all of it before anything relies on it.
from libc.stdint cimport int32_t, int64_t, uint32_t

from moe_cpu.kernels.interface cimport Format

cdef enum:
    MAX_SOURCES = 10
    OPERATION_WORDS = 16
    MAX_TYPES = 256
    MAX_OPERATIONS = 256
    FLAG_OUTPUT = 2
    FLAG_COMPUTE = 16
    USAGE_WEIGHTS = 1

ctypedef struct Node:  # ggml_tensor
    int type
    void* buffer
    int64_t ne[4]  # sizes, innermost first
    size_t nb[4]  # strides in bytes
    int op
    int32_t op_params[OPERATION_WORDS]
    int32_t flags
    Node* src[MAX_SOURCES]
    Node* view_src
    size_t view_offs
    char* data
    char name[64]
    void* extra
    char padding[8]

ctypedef struct Graph:  # the start of ggml_cgraph
    int size
    int n_nodes
    int n_leafs
    Node** nodes
    Node** grads
    Node** grad_accs
    Node** leafs
    int32_t* use_counts  # by place in the hash set that follows
    size_t hash_size
    uint32_t* hash_used
    Node** hash_keys

# The op_params of a CUSTOM node. ggml calls the function on each of its threads.
ctypedef void (*CustomFunction)(Node*, int thread, int threads, void* data) noexcept nogil
ctypedef struct Custom:
    CustomFunction function
    int n_tasks
    void* userdata

ctypedef struct Registry:  # ggml_backend_reg
    int api_version
    const char* (*get_name)(Registry*) noexcept nogil
    size_t (*get_device_count)(Registry*) noexcept nogil
    void* get_device
    void* (*get_proc_address)(Registry*, const char* name) noexcept nogil
    void* context

ctypedef struct Backend:  # ggml_backend
    void* guid
    void* before_compute[12]
    int (*graph_compute)(Backend*, Graph*) noexcept nogil
    void* events[2]
    void (*graph_optimize)(Backend*, Graph*) noexcept nogil  # API 3 passes one more argument
    void* device

ctypedef struct Device:  # ggml_backend_device
    void* before_init[5]
    Backend* (*init_backend)(Device*, const char* parameters) noexcept nogil
    void* buffer_types[2]
    void* (*buffer_from_host_ptr)(Device*, void* start, size_t size, size_t largest) noexcept nogil
    char (*supports_op)(Device*, const Node*) noexcept nogil
    void* after_supports[5]
    Registry* reg

# The operations that we tell apart.
cdef enum Operation:
    OTHER
    LEAF
    VIEW
    RESHAPE
    OTHER_VIEW
    MUL_MAT
    MUL_MAT_ID
    FLASH_ATTN_EXT
    GLU
    UNARY
    SQR
    ADD
    ADD_ID
    MUL
    CONT
    REPEAT
    GET_ROWS

cdef enum GluKind:
    OTHER_GLU
    SWIGLU
    SWIGLU_OAI
    SWIGLU_CLAMP
    GEGLU
    REGLU

ctypedef struct Build:
    Operation operations[MAX_OPERATIONS]
    GluKind glu_kinds[MAX_OPERATIONS]
    int relu
    int f32
    int f16
    int i32
    Node custom  # a CUSTOM node to copy
    Device* cpu
    Device* blas  # or NULL
    const char* (*operation_name)(int op) noexcept nogil
    int (*buffer_usage)(void* buffer) noexcept nogil
    char (*buffer_is_host)(void* buffer) noexcept nogil

cdef Build build
# Our format for the type of a node, or NULL if we do not read it.
cdef const Format* format_of(const Node* node) noexcept nogil
# Of one block. Only for a node that has a format.
cdef size_t type_size(const Node* node) noexcept nogil
# How many nodes of the whole graph read this one, or -1 if that is not known.
cdef int use_count(const Graph* graph, const Node* node) noexcept nogil
# Runs a small matmul on a new CPU backend, through ggml's public functions, and checks its result.
cdef int run_trial() except -1


cdef inline Operation operation_of(const Node* node) noexcept nogil:
    return build.operations[node.op] if node and node.op < MAX_OPERATIONS else OTHER


cdef inline bint is_computed(const Node* node) noexcept nogil:
    """False for views, empty tensors, and nodes of a branch that was not selected."""
    return (
        not LEAF <= operation_of(node) <= OTHER_VIEW and node.flags & FLAG_COMPUTE
        and node.ne[0] != 0 and node.ne[1] != 0 and node.ne[2] != 0 and node.ne[3] != 0
    )
