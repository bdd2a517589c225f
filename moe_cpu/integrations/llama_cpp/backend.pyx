"""Wraps ggml's CPU backend.

Before ggml computes a graph, each run of nodes that we take is replaced by one CUSTOM node. ggml
then calls that node on all its threads, which lends them to the engine. So thread counts, affinity
and cancelling work as they do for its own nodes, with or without OpenMP.
"""
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.time cimport PyTime_PerfCounterRaw as now_ns
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memset, strcmp

from moe_cpu.engine.plan cimport NO_MEMORY, SUCCEEDED, Plan, Status
from moe_cpu.engine.runner cimport Engine, Window, free_engine, new_engine, run_window
from moe_cpu.integrations.llama_cpp.attention cimport plan_attention
from moe_cpu.integrations.llama_cpp.experts cimport plan_experts
from moe_cpu.integrations.llama_cpp.ggml cimport *
from moe_cpu.integrations.llama_cpp.matmuls cimport *
from moe_cpu.integrations.llama_cpp.profile cimport *
from moe_cpu.integrations.llama_cpp.weights cimport *
from moe_cpu.kernels.interface cimport Kernels
from moe_cpu.kernels.tables cimport kernel_table
from moe_cpu.threads.team cimport Loan, Team, free_team, join_loan, new_lent_team, new_lock

import sys

from moe_cpu.integrations.llama_cpp.ggml import UnknownBuildError

cdef enum:
    GGML_FAILED = -1
    GGML_ALLOC_FAILED = -2

ctypedef struct Workspace

# One of our nodes in a graph.
ctypedef struct Replacement:
    Node node
    Workspace* workspace
    Loan loan
    const Node* first  # of the nodes that it replaces
    bint is_one_matmul_id
    Window window
    Plan plan

# What one graph needs while it runs. It is kept for the next graph, of any model.
ctypedef struct Workspace:
    Workspace* next_idle
    Engine* engine
    Team* team
    Status status
    Node** nodes
    int node_room
    Replacement** replacements  # each is allocated when first needed, and never moves
    Node timer
    int next_node  # that the timer will follow
    int64_t clock

ctypedef struct Settings:
    const Kernels* kernels
    int guard
    bint linear
    int most_threads
    bint fuse
    bint attention
    bint profile

cdef Settings settings
cdef Workspace* idle_workspaces = NULL
cdef PyThread_type_lock idle_lock = NULL
cdef Registry our_registry
cdef Backend ggml_backend  # these four hold ggml's own functions
cdef Device ggml_cpu, ggml_blas
cdef Registry ggml_registry


cdef void make_custom(Node* node, CustomFunction function, void* data) noexcept nogil:
    node[0] = build.custom
    (<Custom*>node.op_params)[0] = Custom(function, -1, data)


cdef void lead(void* context) noexcept nogil:
    cdef Replacement* ours = <Replacement*>context
    cdef Workspace* workspace = ours.workspace
    if ours.is_one_matmul_id:
        clear_skipped_slots(ours.first)
    if workspace.status == SUCCEEDED:
        workspace.status = run_window(workspace.engine, &ours.window, workspace.team)


cdef void join(Node* node, int thread, int threads, void* data) noexcept nogil:
    if thread < settings.most_threads:
        join_loan(&(<Replacement*>data).loan, thread, min(threads, settings.most_threads))


cdef void time_last_node(Node* timer, int thread, int threads, void* data) noexcept nogil:
    """When profiling, this follows every node."""
    cdef Workspace* workspace = <Workspace*>data
    if thread:
        return
    cdef const Node* node = workspace.nodes[workspace.next_node]
    cdef int64_t now = now_ns()
    if node.op != timer.op or (<Custom*>node.op_params).function != join:
        add_to_operation(node.op, now - workspace.clock)
    workspace.clock = now
    workspace.next_node += 2


cdef Workspace* take_workspace() noexcept nogil:
    global idle_workspaces
    PyThread_acquire_lock(idle_lock, WAIT_LOCK)
    cdef Workspace* workspace = idle_workspaces
    if workspace:
        idle_workspaces = workspace.next_idle
    PyThread_release_lock(idle_lock)
    if workspace:
        return workspace
    cdef Engine* engine = new_engine(settings.kernels, settings.guard, settings.linear)
    cdef Team* team = new_lent_team()
    workspace = <Workspace*>calloc(1, sizeof(Workspace))
    if engine == NULL or team == NULL or workspace == NULL:
        free_engine(engine)
        free_team(team)
        free(workspace)
        return NULL
    workspace.engine, workspace.team = engine, team
    make_custom(&workspace.timer, time_last_node, workspace)
    return workspace


cdef void return_workspace(Workspace* workspace) noexcept nogil:
    global idle_workspaces
    PyThread_acquire_lock(idle_lock, WAIT_LOCK)
    workspace.next_idle, idle_workspaces = idle_workspaces, workspace
    PyThread_release_lock(idle_lock)


cdef bint make_room(Workspace* workspace, int count) noexcept nogil:
    cdef int room = workspace.node_room
    if count <= room:
        return True
    cdef void* grown = realloc(workspace.nodes, 2 * count * sizeof(Node*))
    if grown:
        workspace.nodes = <Node**>grown
        grown = realloc(workspace.replacements, count * sizeof(Replacement*))
    if grown:
        workspace.replacements, workspace.node_room = <Replacement**>grown, count
        memset(workspace.replacements + room, 0, (count - room) * sizeof(Replacement*))
    return grown != NULL


cdef int plan_nodes(const Graph* graph, int first, Replacement* ours) noexcept nogil:
    """Returns the index after the nodes that `ours` replaces, or 0 if there are none."""
    cdef const Node* node = graph.nodes[first]
    cdef int index, end = 0
    ours.first, ours.is_one_matmul_id = node, False
    if operation_of(node) == MUL_MAT:
        return plan_matmuls(graph, first, settings.fuse, &ours.plan, &ours.window)
    if operation_of(node) == FLASH_ATTN_EXT and settings.attention:
        return first + 1 if plan_attention(node, &ours.plan, &ours.window) else 0
    if operation_of(node) == MUL_MAT_ID:
        follow_experts(node.src[0])
        if settings.fuse:
            end = plan_experts(graph, first, &ours.plan, &ours.window)
        if end == 0 and plan_matmul_id(node, &ours.plan, &ours.window):
            ours.is_one_matmul_id, end = True, first + 1
        for index in range(first + 1, end):  # a block's tensors may lie in two shards
            if operation_of(graph.nodes[index]) == MUL_MAT_ID:
                follow_experts(graph.nodes[index].src[0])
    return end


cdef int replace_nodes(const Graph* graph, Workspace* workspace) noexcept nogil:
    """Fills `workspace.nodes`. Returns their count, or -1 if there is no memory."""
    cdef Replacement** unused = workspace.replacements
    cdef Replacement* ours
    cdef Node* node
    cdef int end, index = 0, count = 0
    while index < graph.n_nodes:
        node = graph.nodes[index]
        index += 1
        if not is_computed(node):
            continue
        if unused[0] == NULL:
            ours = unused[0] = <Replacement*>malloc(sizeof(Replacement))
            if ours == NULL:
                return -1
            make_custom(&ours.node, join, ours)
            ours.workspace = workspace
        ours = unused[0]
        end = plan_nodes(graph, index - 1, ours)
        if end and not ours.plan.invalid:
            ours.loan = Loan(workspace.team, lead, ours, 0)
            node, index = &ours.node, end
            unused += 1
        workspace.nodes[count], workspace.nodes[count + 1] = node, &workspace.timer
        count += 1 + settings.profile
    return count


cdef int compute(Backend* backend, Graph* graph) noexcept nogil:
    cdef Workspace* workspace = take_workspace()
    if workspace == NULL:
        return GGML_ALLOC_FAILED
    cdef Node** nodes = graph.nodes
    cdef int node_count = graph.n_nodes, status = GGML_ALLOC_FAILED
    cdef int count = replace_nodes(graph, workspace) if make_room(workspace, node_count) else -1
    if count >= 0:
        workspace.status, workspace.next_node, workspace.clock = SUCCEEDED, 0, now_ns()
        # In place, so that ggml keeps the rest of the graph, whose layout we do not know.
        graph.nodes, graph.n_nodes = workspace.nodes, count
        status = ggml_backend.graph_compute(backend, graph)
        graph.nodes, graph.n_nodes = nodes, node_count
        if workspace.status != SUCCEEDED:
            explain(workspace.status)
            status = GGML_ALLOC_FAILED if workspace.status == NO_MEMORY else GGML_FAILED
    if settings.profile:
        move_to_profile(&workspace.engine.stats)
    return_workspace(workspace)
    return status


cdef void optimize(Backend* backend, Graph* graph) noexcept nogil:
    gather_matmuls(graph)


cdef Backend* init_backend(Device* device, const char* parameters) noexcept nogil:
    cdef Backend* backend = ggml_cpu.init_backend(device, parameters)
    if backend and ggml_backend.graph_compute == NULL:  # in the trial, before any other thread
        ggml_backend.graph_compute = backend.graph_compute
    if backend:
        backend.graph_compute = compute
        if settings.fuse and backend.graph_optimize == NULL:
            backend.graph_optimize = optimize
    return backend


cdef void* find_procedure(Registry* registry, const char* name) noexcept nogil:
    """Without extra buffer types, llama.cpp repacks nothing, and weights stay in their file."""
    if strcmp(name, "ggml_backend_dev_get_extra_bufts") == 0:
        return NULL
    cdef void* procedure = ggml_registry.get_proc_address(registry, name)
    if strcmp(name, "ggml_backend_cpu_is_numa") == 0:
        return <void*>wrap_is_numa(<IsNuma>procedure)
    return procedure


cdef void* buffer_from_mapping(
    Device* device, void* start, size_t size, size_t largest
) noexcept nogil:
    on_weights_mapped()
    return ggml_cpu.buffer_from_host_ptr(device, start, size, largest)


cdef char blas_supports(Device* device, const Node* node) noexcept nogil:
    """BLAS would take large matmuls before the CPU backend sees them, and we are faster."""
    return not takes_matmul(node) and ggml_blas.supports_op(device, node)


cdef const char* our_name(Registry* registry) noexcept nogil:
    return "moe_cpu"


cdef size_t no_devices(Registry* registry) noexcept nogil:
    return 0


def registry():
    """The address of a registry with no devices, or 0 until the backend is installed."""
    return <size_t>&our_registry if our_registry.api_version else 0


def install(toggles):
    """Call `ggml.bind` first. Returns the backend API's version, or raises UnknownBuildError."""
    global settings, idle_lock, ggml_cpu, ggml_blas, ggml_registry, our_registry
    pool = toggles.pool
    settings = Settings(
        kernel_table(pool.isa), pool.nt_guard, pool.linear_prefetch, toggles.most_threads,
        toggles.fuse, toggles.attention, False,
    )
    idle_lock = new_lock(False)
    if idle_lock == NULL:
        raise MemoryError("the backend could not allocate a lock")
    ggml_cpu, ggml_registry = build.cpu[0], build.cpu.reg[0]
    build.cpu.init_backend, build.cpu.reg.get_proc_address = init_backend, find_procedure
    try:
        run_trial()
        if idle_workspaces == NULL:
            raise UnknownBuildError("this build of ggml does not call the functions that we wrap")
    except BaseException:
        build.cpu[0], build.cpu.reg[0] = ggml_cpu, ggml_registry
        raise
    build.cpu.buffer_from_host_ptr = buffer_from_mapping
    if build.blas != NULL and sys.platform != "darwin":  # Apple's BLAS has a matrix unit of its own
        ggml_blas = build.blas[0]
        build.blas.supports_op = blas_supports
    if pool.profile:
        settings.profile = True
        print_profile_at_exit()
    our_registry = Registry(ggml_registry.api_version, our_name, no_devices, NULL, NULL, NULL)
    return ggml_registry.api_version
