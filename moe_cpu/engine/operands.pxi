# What a window runs. The Python side has checked every shape by the time these are built.
ctypedef struct Matrix:
    Format format
    const uint8_t* data  # NULL where the matrix is absent
    Py_ssize_t expert_bytes
    size_t row_bytes
    int experts
    int rows
    int width
    const float* bias  # (experts, rows), or NULL
    const float* scale  # (experts,), or NULL

ctypedef struct Bank:
    Matrix gate
    Matrix up
    Matrix down
    Activation activation
    bint weights_input


cpdef enum Gating:
    SOFTMAX = 1
    SIGMOID_GATE = 2
    SOFTMAX_OF_CHOSEN = 3
    SQRT_SOFTPLUS_GATE = 4

ctypedef struct Selection:
    int top_k
    Gating gating
    bint on_logits
    const float* bias
    int groups
    int groups_used
    bint normalize
    float least_sum
    float scale

# `projection` alone is a matmul. With a selection it is a router.
ctypedef struct Operands:
    Matrix projection
    Selection selection
    Bank routed
    Bank shared
    Matrix shared_gate


cdef const Kernels* kernel_table(object capsule) except NULL:
    return <const Kernels*>PyCapsule_GetPointer(capsule, NULL)


@cython.final
cdef class Plan:
    """Operands bound to one ISA's kernels. Keeps their buffers alive."""
    cdef Operands operands
    cdef const Kernels* kernels
    cdef list buffers

    def __init__(self, kernels):
        self.kernels = kernel_table(kernels)
        self.buffers = []

    cdef const float* hold_floats(self, const float[::1] values) except? NULL:
        if values is None:
            return NULL
        self.buffers.append(values.base)
        return &values[0]

    cdef int bind(self, Matrix* matrix, object source) except -1:
        cdef const uint8_t[:, :, :] data
        if source is None:
            return 0
        packed, type_name, matrix.width, bias, scale = source
        if not self.kernels.find_format(type_name, &matrix.format):
            raise ValueError(f"no kernel reads {type_name}")
        data = packed
        self.buffers.append(packed)
        matrix.data = &data[0, 0, 0]
        matrix.expert_bytes = data.strides[0]
        matrix.experts, matrix.rows, matrix.row_bytes = data.shape[0], data.shape[1], data.shape[2]
        matrix.bias = self.hold_floats(bias)
        matrix.scale = self.hold_floats(scale)
        return 0

    def set_projection(self, source):
        self.bind(&self.operands.projection, source)

    def set_shared_gate(self, source):
        self.bind(&self.operands.shared_gate, source)

    def set_experts(self, bint shared, gate, up, down, activation, bint weights_input):
        cdef Bank* bank = &self.operands.shared if shared else &self.operands.routed
        self.bind(&bank.gate, gate)
        self.bind(&bank.up, up)
        self.bind(&bank.down, down)
        bank.activation.kind, bank.activation.gate_limit, bank.activation.up_limit = activation
        bank.weights_input = weights_input

    def set_selection(
        self, int top_k, Gating gating, bint on_logits, bias, int groups, int groups_used,
        bint normalize, float least_sum, float scale,
    ):
        self.operands.selection = Selection(
            top_k, gating, on_logits, self.hold_floats(bias), groups, groups_used,
            normalize, least_sum, scale,
        )

    def dequantize(self, float[:, :, ::1] out):
        """Writes the projection's weights."""
        cdef const Matrix* matrix = &self.operands.projection
        cdef Product product
        cdef int expert
        cdef fenv_t callers
        with nogil:
            fegetenv(&callers)
            fesetenv(FE_DFL_ENV)
            for expert in range(matrix.experts):
                product = product_of(matrix, expert, 0, matrix.rows)
                product.out = &out[expert, 0, 0]
                self.kernels.dequantize(&product)
            fesetenv(&callers)


cdef inline const uint8_t* row_address(const Matrix* matrix, int expert, int row) noexcept nogil:
    return matrix.data + expert * matrix.expert_bytes + row * matrix.row_bytes


cdef inline Product product_of(const Matrix* matrix, int expert, int row, int count) noexcept nogil:
    cdef Product product
    product.format = &matrix.format
    product.rows = row_address(matrix, expert, row)
    product.row_stride = matrix.row_bytes
    product.row_count = count
    product.width = matrix.width
    product.linear = False
    return product


ACTIVATION_KINDS = {
    "swiglu": SILU,
    "swiglu_clamp_before": SILU_CLAMP_BEFORE,
    "swiglu_clamp_after": SILU_CLAMP_AFTER,
    "swiglu_oai": SILU_OAI,
    "geglu": GELU,
    "reglu": RELU,
    "relu2": RELU_SQUARED,
    "situ": SITU,
}
