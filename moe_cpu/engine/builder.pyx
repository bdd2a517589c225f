"""Builds a plan from Python's objects, whose shapes the layers have checked."""
cimport cython
from cpython.buffer cimport (
    PyBUF_C_CONTIGUOUS,
    PyBUF_STRIDES,
    PyBuffer_Release,
    PyObject_GetBuffer,
)
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memset

from moe_cpu.engine.interface cimport *
from moe_cpu.kernels.tables cimport find_format, kernel_table

ACTIVATION_KINDS = frozendict(
    swiglu=SILU,
    swiglu_clamp_before=SILU_CLAMP_BEFORE,
    swiglu_clamp_after=SILU_CLAMP_AFTER,
    swiglu_oai=SILU_OAI,
    geglu=GELU,
    reglu=RELU,
    relu2=RELU_SQUARED,
    situ=SITU,
)
GATINGS = ("softmax", "sigmoid", "softmax_of_chosen", "sqrt_softplus")  # in the order of Gating
ABSENT = NO_BUFFER
ARGUMENT_LIMIT = MAX_ARGUMENTS


@cython.final
cdef class PlanBuilder:
    """A plan and its weights. Buffers are numbers, and the first `arguments` come with a call."""

    def __cinit__(self, str isa, int arguments):
        self.kernels = kernel_table(isa)
        self.owners, self.watches, self.weights_in_memory = [], [], []
        begin_plan(&self.plan, arguments)

    cdef const void* keep(self, object values) except? NULL:
        cdef Py_buffer view
        if values is None:
            return NULL
        PyObject_GetBuffer(values, &view, PyBUF_C_CONTIGUOUS)
        self.owners.append(values)
        cdef const void* data = view.buf
        PyBuffer_Release(&view)
        return data

    cdef const float* keep_floats(self, object values) except? NULL:
        return <const float*>self.keep(values)

    cdef Norm norm_of(self, object norm) except *:
        if norm is None:
            return Norm(0, NULL, False)
        return Norm(norm.epsilon, self.keep_floats(norm.weight), norm.weight_first)

    cdef Selection selection_of(self, object router) except *:
        return Selection(
            router.logits.weight.shape[0], router.top_k, GATINGS.index(router.gating) + 1,
            router.selects_on_logits, self.keep_floats(router.selection_bias),
            router.groups, router.groups_used if router.groups > 1 else 1,
            router.normalize, router.least_sum, router.scale,
        )

    cdef int bind(self, Matrix* matrix, object projection) except -1:
        cdef Py_buffer view
        memset(matrix, 0, sizeof(Matrix))
        if projection is None:
            return 0
        weight = projection.weight
        matrices = weight.matrices()
        find_format(self.kernels, weight.type, &matrix.format)
        PyObject_GetBuffer(matrices, &view, PyBUF_STRIDES)
        matrix.data, matrix.width = <uint8_t*>view.buf, weight.shape[len(weight.shape) - 1]
        matrix.experts, matrix.rows = view.shape[0], view.shape[1]
        matrix.expert_stride = view.strides[0]
        matrix.row_stride = view.strides[1] if matrix.rows > 1 else view.shape[2]
        PyBuffer_Release(&view)
        if weight.watch is None:
            self.weights_in_memory.append(matrices)
        elif weight.watch not in self.watches:  # closing the model must be able to unmap it
            self.watches.append(weight.watch)
        matrix.bias, matrix.bias_stride = self.keep_floats(projection.bias), matrix.rows
        matrix.scale = self.keep_floats(projection.scale)
        if weight.rotation is not None:
            matrix.rotation_block = weight.rotation.block
            matrix.rotation_signs = self.keep_floats(weight.rotation.signs)
        return 0

    cdef int bind_set(self, ExpertSet* target, object experts, int ids, int weights) except -1:
        memset(target, 0, sizeof(ExpertSet))
        target.output_norm = self.norm_of(experts.output_norm)
        self.bind(&target.matrices[<int>GATE_PART], experts.gate)
        self.bind(&target.matrices[<int>UP_PART], experts.up)
        self.bind(&target.matrices[<int>DOWN_PART], experts.down)
        how = experts.activation
        target.activation = Activation(
            ACTIVATION_KINDS[how.name], how.limit or 0, how.up_limit or 0
        )
        target.weights_input, target.ids, target.weights = experts.weights_input, ids, weights
        return 0

    def new_buffer(self):
        return new_buffer(&self.plan)

    def prepare(self, int x, projection):
        """Quantises `x` here, beside the step before, for a later step that needs it."""
        cdef Matrix matrix
        self.bind(&matrix, projection)
        add_prepare(&self.plan, x, 1, &matrix)

    def project(self, int x, projection, int out):
        cdef Matrix matrix
        self.bind(&matrix, projection)
        add_project(&self.plan, x, 1, &matrix, out)

    def sigmoid(self, int values):
        add_sigmoid(&self.plan, values)

    def normalized(self, int x, int width, norm):
        """The buffer that holds the norm of `x`, which is `x` itself if `norm` is None."""
        if norm is None:
            return x
        cdef Norm bound = self.norm_of(norm)
        cdef int out = new_buffer(&self.plan)
        add_normalize(&self.plan, x, width, &bound, out)
        return out

    def combine(self, int total, int addend, int width, float scale=1):
        add_combine(&self.plan, total, addend, width, scale)

    def route(self, int logits, router, int ids, int weights, int token_ids=NO_BUFFER):
        cdef Selection selection = self.selection_of(router)
        cdef TokenRouting by_token = TokenRouting(
            <const int32_t*>self.keep(router.token_table), self.keep_floats(router.media_bias)
        )
        if token_ids == NO_BUFFER:
            add_route(&self.plan, logits, &selection, ids, weights)
        else:
            add_route_by_token(&self.plan, logits, &selection, token_ids, &by_token, ids, weights)

    def route_to_groups(self, int logits, router, int chosen, grouped, int ids, int weights):
        cdef Selection selection = self.selection_of(router)
        cdef int group_size = selection.experts // grouped.experts.count
        selection.scale = router.scale * grouped.scale
        add_route_to_groups(&self.plan, logits, &selection, chosen, group_size, ids, weights)

    def experts(self, int x, list sets, int out, bint counted=True):
        """Each set is (experts, ids, weights), where those buffers may be ABSENT."""
        cdef ExpertSet bound[MAX_EXPERT_SETS]
        cdef int index
        if len(sets) > MAX_EXPERT_SETS:
            raise ValueError(f"a layer has {len(sets)} sets of experts; the most is 3")
        for index, (experts, ids, weights) in enumerate(sets):
            self.bind_set(&bound[index], experts, ids, weights)
        bound[0].is_uncounted = not counted
        add_experts(&self.plan, x, bound, len(sets), out)

    def read(self, experts, int ids):
        cdef ExpertSet bound
        self.bind_set(&bound, experts, ids, NO_BUFFER)
        add_read(&self.plan, add_group(&self.plan, &bound, 1))
