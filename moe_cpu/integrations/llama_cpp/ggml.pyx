"""Looks ggml up by name, and checks our declarations against it. ggml.pxd has the declarations."""
from libc.string cimport memset, strcmp, strncpy

from moe_cpu.kernels.tables cimport find_format, kernel_table
from moe_cpu.threads.team cimport shared_load, shared_store


class UnknownBuildError(Exception):
    """This ggml is not laid out as we expect."""


ctypedef struct InitParameters:
    size_t mem_size
    void* mem_buffer
    char no_alloc

# A small graph made by ggml's own functions: out = view(weights) @ x.
ctypedef struct Sample:
    void* context
    Node* weights
    Node* view
    Node* x
    Node* out
    Graph* graph

ctypedef void* (*OfPointer)(void*) noexcept nogil
ctypedef const char* (*NameOf)(int) noexcept nogil
ctypedef int64_t (*SizeOf)(int) noexcept nogil

cdef enum:
    NOT_READ
    UNCHECKED
    SAME

ctypedef struct KnownType:
    int64_t verdict
    char name[16]
    int block_weights
    int block_bytes
    Format format

cdef Build build
cdef KnownType known_types[MAX_TYPES]
cdef NameOf type_name
cdef SizeOf block_weights, block_bytes
cdef object address_of = None

OPERATIONS = frozendict(
    NONE=LEAF, VIEW=VIEW, RESHAPE=RESHAPE, PERMUTE=OTHER_VIEW, TRANSPOSE=OTHER_VIEW,
    MUL_MAT=MUL_MAT, MUL_MAT_ID=MUL_MAT_ID, FLASH_ATTN_EXT=FLASH_ATTN_EXT, GLU=GLU, UNARY=UNARY,
    SQR=SQR, ADD=ADD, ADD_ID=ADD_ID, MUL=MUL, CONT=CONT, REPEAT=REPEAT, GET_ROWS=GET_ROWS,
)
GLU_KINDS = frozendict(
    SWIGLU=SWIGLU, SWIGLU_OAI=SWIGLU_OAI, SWIGLU_CLAMP=SWIGLU_CLAMP, GEGLU=GEGLU, REGLU=REGLU
)


cdef void* function(str name) except NULL:
    return <void*><size_t>address_of(name)


cdef int require(bint holds, str what) except -1:
    if not holds:
        raise UnknownBuildError(f"this build of ggml has another layout of {what}")
    return 0


cdef int use_count(const Graph* graph, const Node* node) noexcept nogil:
    cdef size_t place = <size_t>node >> 4
    if graph.use_counts == NULL:
        return -1
    for _ in range(graph.hash_size):
        place %= graph.hash_size
        if not graph.hash_used[place // 32] >> place % 32 & 1:
            break
        if graph.hash_keys[place] == node:
            return graph.use_counts[place]
        place += 1
    return -1


cdef Node* new_matrix(void* context, int64_t width, int64_t rows) except NULL:
    return (<Node* (*)(void*, int, int64_t, int64_t) noexcept>function("ggml_new_tensor_2d"))(
        context, build.f32, width, rows
    )


cdef int make_sample(Sample* sample) except -1:
    cdef void* context = (<void* (*)(InitParameters) noexcept>function("ggml_init"))(
        InitParameters(1 << 20, NULL, False)
    )
    sample.context = context
    sample.weights, sample.x = new_matrix(context, 16, 5), new_matrix(context, 16, 2)
    sample.view = (
        <Node* (*)(void*, Node*, int64_t, int64_t, size_t, size_t) noexcept>function("ggml_view_2d")
    )(context, sample.weights, 16, 3, 64, 128)
    sample.out = (<Node* (*)(void*, Node*, Node*) noexcept>function("ggml_mul_mat"))(
        context, sample.view, sample.x
    )
    (<OfPointer>function("ggml_set_output"))(sample.out)
    sample.graph = <Graph*>(<OfPointer>function("ggml_new_graph"))(context)
    (<void (*)(Graph*, Node*) noexcept>function("ggml_build_forward_expand"))(
        sample.graph, sample.out
    )
    return 0


cdef void do_nothing(Node* node, int thread, int threads, void* data) noexcept nogil:
    pass


ctypedef Node* (*NewCustom)(
    void*, int, int64_t, int64_t, int64_t, int64_t, Node**, int, CustomFunction, int, void*
) noexcept


cdef int check_nodes(const Sample* sample) except -1:
    """A pointer is followed only after the fields around it have proved to be in their places."""
    cdef const Node* out = sample.out
    cdef const Graph* graph = sample.graph
    require(
        (out.type, out.ne[0], out.ne[1], out.nb[1], out.nb[3]) == (build.f32, 3, 2, 12, 24)
        and out.flags == FLAG_OUTPUT | FLAG_COMPUTE and out.extra == NULL
        and out.src[0] == sample.view and out.src[1] == sample.x
        and sample.view.view_src == sample.weights and sample.view.view_offs == 128
        and out.data == (<OfPointer>function("ggml_get_data"))(sample.out)
        and <void*>out.name == (<OfPointer>function("ggml_get_name"))(sample.out)
        and (<size_t (*)() noexcept>function("ggml_tensor_overhead"))() == sizeof(Node) + 32,
        "tensors",
    )
    require(
        graph.n_nodes == 2 and graph.n_leafs == 2
        and graph.nodes == (<OfPointer>function("ggml_graph_nodes"))(sample.graph)
        and <void*>graph.use_counts > <void*>graph.leafs and graph.hash_size >= <size_t>graph.size
        and <void*>graph.hash_keys == <void*>align(graph.use_counts + graph.hash_size)
        and <void*>graph.hash_used == <void*>(graph.hash_keys + graph.hash_size)
        and (use_count(graph, sample.view), use_count(graph, out)) == (1, 0),
        "graphs",
    )
    build.custom = (<NewCustom>function("ggml_custom_4d"))(
        sample.context, build.f32, 1, 1, 1, 1, NULL, 0, do_nothing, -1, &build
    )[0]
    cdef const Custom* custom = <Custom*>build.custom.op_params
    require(
        custom.function == do_nothing and custom.n_tasks == -1 and custom.userdata == &build
        and 0 < build.custom.op < MAX_OPERATIONS,
        "custom operations",
    )
    build.custom.flags, build.custom.data = FLAG_COMPUTE, NULL
    return 0


cdef inline size_t align(const void* address) noexcept:
    return (<size_t>address + 7) // 8 * 8


cdef int read_operations(const Sample* sample) except -1:
    """ggml has no count of names, and reading past a table's end would crash. So a table is read
    up to an entry that ggml has just made: GLU is the last operation that we need."""
    cdef NameOf name_of = <NameOf>function("ggml_op_name")
    cdef Node* node = NULL
    cdef int op
    for name in GLU_KINDS:
        try:
            address = address_of(f"ggml_{name.lower()}" + "_split" * ("_" not in name))
        except UnknownBuildError:  # a kind that came later
            continue
        node = (<Node* (*)(void*, Node*, Node*, float, float) noexcept><size_t>address)(
            sample.context, sample.x, sample.x, 2, 3
        )
        require(0 <= node.op_params[0] < MAX_OPERATIONS and node.op_params[1] == 0, "activations")
        limits = (<float*>node.op_params)[2], (<float*>node.op_params)[3]
        if limits == {"SWIGLU_OAI": (2, 3), "SWIGLU_CLAMP": (0, 2)}.get(name, (0, 0)):
            build.glu_kinds[node.op_params[0]] = GLU_KINDS[name]
    require(node != NULL and build.custom.op < node.op < MAX_OPERATIONS, "operations")
    build.operation_name = name_of
    for op in range(node.op + 1):
        build.operations[op] = OPERATIONS.get(name_of(op).decode(), OTHER)
    require(operation_of(sample.out) == MUL_MAT and operation_of(node) == GLU, "operations")
    node = (<Node* (*)(void*, Node*) noexcept>function("ggml_relu"))(sample.context, sample.x)
    build.relu = node.op_params[0]
    return 0


cdef const Format* format_of(const Node* node) noexcept nogil:
    """ggml has no count of its types and aborts past the last, so each is checked when seen."""
    if not 0 <= node.type < MAX_TYPES:
        return NULL
    cdef KnownType* known = &known_types[node.type]
    if shared_load(&known.verdict) == UNCHECKED:
        shared_store(
            &known.verdict,
            SAME if strcmp(type_name(node.type), known.name) == 0
            and block_weights(node.type) == known.block_weights
            and block_bytes(node.type) == known.block_bytes else NOT_READ,
        )
    return &known.format if shared_load(&known.verdict) == SAME else NULL


cdef size_t type_size(const Node* node) noexcept nogil:
    return known_types[node.type].block_bytes


cdef int read_formats(str isa, formats) except -1:
    global type_name, block_weights, block_bytes
    cdef KnownType* known
    type_name = <NameOf>function("ggml_type_name")
    block_weights = <SizeOf>function("ggml_blck_size")
    block_bytes = <SizeOf>function("ggml_type_size")
    for format in formats:
        if format.type_id < MAX_TYPES:
            known = &known_types[format.type_id]
            find_format(kernel_table(isa), format.name, &known.format)
            name = format.name.lower().replace("_k", "_K").encode()
            strncpy(known.name, name, sizeof(known.name) - 1)
            known.block_weights, known.block_bytes = format.block_weights, format.block_bytes
            known.verdict = UNCHECKED
    build.f32, build.f16, build.i32 = 0, 1, 26  # files fix these
    names = type_name(build.f32), type_name(build.f16), type_name(build.i32)
    return require(names == (b"f32", b"f16", b"i32"), "types")


cdef int find_devices() except -1:
    cdef OfPointer registry_of = <OfPointer>function("ggml_backend_dev_backend_reg")
    build.cpu = (<Device* (*)(int) noexcept>function("ggml_backend_dev_by_type"))(0)
    if build.cpu == NULL:
        raise UnknownBuildError("it has no CPU backend")
    cdef int version = (<Registry*>registry_of(build.cpu)).api_version
    if version not in (2, 3):
        raise UnknownBuildError(f"it has backend API {version}, and we know 2 and 3")
    require(build.cpu.reg == registry_of(build.cpu), "devices")
    build.blas = (<Device* (*)(const char*) noexcept>function("ggml_backend_dev_by_name"))(b"BLAS")
    cdef Backend* backend = new_backend()
    cdef int index
    filled = [backend.before_compute[index] != NULL for index in range(12)]
    known = (
        backend.device == build.cpu and backend.graph_compute != NULL
        and filled == [1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 0, 1] and backend.events[0] == NULL
    )
    (<OfPointer>function("ggml_backend_free"))(backend)
    require(known, "backends")
    build.buffer_usage = <int (*)(void*) noexcept nogil>function("ggml_backend_buffer_get_usage")
    build.buffer_is_host = <char (*)(void*) noexcept nogil>function("ggml_backend_buffer_is_host")
    return 0


cdef Backend* new_backend() except NULL:
    cdef Backend* backend = (
        <Backend* (*)(Device*, const char*) noexcept>function("ggml_backend_dev_init")
    )(build.cpu, NULL)
    require(backend != NULL, "backends")
    return backend


cdef int run_trial() except -1:
    cdef Sample sample
    cdef int index
    make_sample(&sample)
    for index in range(5 * 16):
        (<float*>sample.weights.data)[index] = index // 16
        (<float*>sample.x.data)[index % 32] = 1 + index % 32 // 16
    cdef Backend* backend = new_backend()
    (<void (*)(Backend*, int) noexcept>procedure(b"ggml_backend_set_n_threads"))(backend, 1)
    cdef int status = (<int (*)(Backend*, Graph*) noexcept>function("ggml_backend_graph_compute"))(
        backend, sample.graph
    )
    products = [(<float*>sample.out.data)[index] for index in range(6)]
    (<OfPointer>function("ggml_backend_free"))(backend)
    (<OfPointer>function("ggml_free"))(sample.context)
    return require(status == 0 and products == [32, 48, 64, 64, 96, 128], "matmuls")


cdef void* procedure(const char* name) except NULL:
    cdef void* found = (
        <void* (*)(Registry*, const char*) noexcept>function("ggml_backend_reg_get_proc_address")
    )(build.cpu.reg, name)
    require(found != NULL, "registries")
    return found


def bind(find_address, str isa, formats):
    """`find_address` gives a function's address by name. Raises UnknownBuildError."""
    global address_of
    cdef Sample sample
    address_of = find_address
    memset(&build, 0, sizeof(build))
    find_devices()
    read_formats(isa, formats)
    make_sample(&sample)
    try:
        check_nodes(&sample)
        read_operations(&sample)
    finally:
        (<OfPointer>function("ggml_free"))(sample.context)


def declarations():
    """What we assume, as C expressions and their values, for a test against ggml's headers."""
    cdef Node* node = NULL
    cdef Graph* graph = NULL
    cdef Backend* backend = NULL
    cdef Device* device = NULL
    cdef Registry* registry = NULL
    cdef Custom* custom = NULL
    offsets = {
        "tensor": dict(
            buffer=<size_t>&node.buffer, ne=<size_t>node.ne, nb=<size_t>node.nb,
            op=<size_t>&node.op, op_params=<size_t>node.op_params, flags=<size_t>&node.flags,
            src=<size_t>node.src, view_src=<size_t>&node.view_src, data=<size_t>&node.data,
            view_offs=<size_t>&node.view_offs, extra=<size_t>&node.extra,
        ),
        "cgraph": {
            "n_nodes": <size_t>&graph.n_nodes, "nodes": <size_t>&graph.nodes,
            "use_counts": <size_t>&graph.use_counts,
            "visited_hash_set.size": <size_t>&graph.hash_size,
            "visited_hash_set.used": <size_t>&graph.hash_used,
            "visited_hash_set.keys": <size_t>&graph.hash_keys,
        },
        "backend": {
            "iface.graph_compute": <size_t>&backend.graph_compute,
            "iface.graph_optimize": <size_t>&backend.graph_optimize,
            "device": <size_t>&backend.device,
        },
        "backend_device": {
            "iface.init_backend": <size_t>&device.init_backend,
            "iface.supports_op": <size_t>&device.supports_op, "reg": <size_t>&device.reg,
        },
        "backend_reg": {
            "iface.get_device_count": <size_t>&registry.get_device_count,
            "iface.get_proc_address": <size_t>&registry.get_proc_address,
        },
        "custom_op_params": {
            "n_tasks": <size_t>&custom.n_tasks, "userdata": <size_t>&custom.userdata
        },
    }
    return {
        f"offsetof(struct ggml_{name}, {field})": offset
        for name, fields in offsets.items() for field, offset in fields.items()
    } | {
        "sizeof(struct ggml_tensor)": sizeof(Node),
        "sizeof(struct ggml_backend_reg)": sizeof(Registry),
        "GGML_TENSOR_FLAG_OUTPUT": FLAG_OUTPUT,
        "GGML_TENSOR_FLAG_COMPUTE": FLAG_COMPUTE,
        "GGML_BACKEND_BUFFER_USAGE_WEIGHTS": USAGE_WEIGHTS,
    }
