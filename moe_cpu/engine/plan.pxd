# A plan lists steps, and the buffers between them. It is a plain struct, so a host may build one
# on its stack. Each kind of step has a module in steps/ with a function that adds it to a plan.
from libc.stdint cimport int64_t, uint8_t, uint64_t

from moe_cpu.engine.layer_stats cimport StatsByLayer
from moe_cpu.engine.scratch cimport Scratch
from moe_cpu.kernels.interface cimport PATH_COUNT, Format, Kernels

# The table of steps. Their names in lower case are the keys of `stats()["seconds"]`.
cpdef enum StepName:
    PREPARE
    PROJECT
    ROUTE
    GROUP_SLOTS  # "group"
    GATE_UP
    DOWN
    SUM
    READ
    NORMALIZE
    FETCH
    ATTEND

cdef enum:
    STEP_NAMES = 16  # room for that table
    MAX_STEPS = 48
    MAX_BUFFERS = 48
    MAX_ARGUMENTS = 16
    OPERAND_WORDS = 1024
    NO_BUFFER = -1
    # Work is counted in units of one weight times one token. This many take about a microsecond.
    MICROSECOND = 1 << 17

cdef enum Status:
    SUCCEEDED
    INVALID_PLAN
    NO_MEMORY
    BAD_EXPERT_ID
    CANCELLED
    READ_FAILED

# A weight matrix, or one for each expert: scale * (weights @ x) + bias.
ctypedef struct Matrix:
    Format format
    const uint8_t* data  # NULL where the matrix is absent
    Py_ssize_t expert_stride  # bytes, as is row_stride
    size_t row_stride
    int experts
    int rows
    int width
    const float* bias  # for each row of each expert, or NULL
    size_t bias_stride  # floats from one expert to the next
    const float* scale  # for each expert, or NULL
    # Where the weights are Hadamard-folded, x is rotated first, as weights/hadamard.pxd describes.
    int rotation_block  # 0 for no rotation
    const float* rotation_signs

# x / sqrt(mean(x * x) + epsilon) * weight.
ctypedef struct Norm:
    double epsilon  # 0 where the norm is absent
    const float* weight  # NULL for ones
    bint weight_first  # the weight multiplies x before the mean is taken

# A row for each token, or several: one for each of its slots or heads. Strides are in bytes.
ctypedef struct Buffer:
    char* data
    size_t token_stride
    size_t row_stride  # between the rows of one token

ctypedef struct Stats:
    int64_t windows
    int64_t tokens
    int64_t bytes_read
    int64_t rows[<int>PATH_COUNT]
    int64_t nanoseconds[STEP_NAMES]  # steps that ran together count under the first
    int64_t units[STEP_NAMES]  # of the latest window, as is least_claim
    int64_t least_claim[STEP_NAMES]

# Something that a step wants done when its window ends, however it ends.
ctypedef struct Cleanup:
    void (*run)(Cleanup*) noexcept nogil
    Cleanup* next

# What a step sees of the window that is running.
ctypedef struct Run:
    const Kernels* kernels
    int guard
    bint linear
    int threads
    int tokens
    int top_k
    Buffer buffers[MAX_BUFFERS]
    size_t worker_floats  # a step that needs more raises it when it reserves
    float* worker_scratch
    # Only the leader may write the rest.
    Status status
    Stats* stats
    int64_t* expert_tokens
    StatsByLayer* stats_by_layer
    bint repeats_step  # set by a step's `begin`: after this work, the step is to begin again
    Cleanup* cleanups

# A step's work in one window: `items` that cost `item_units` each.
ctypedef struct Work:
    int64_t items
    int64_t item_units
    int64_t least_claim  # in units

ctypedef struct StepKind:
    StepName name
    # Takes the step's buffers from the scratch memory, and does not touch them. May be NULL.
    void (*reserve)(const void* operands, Run*, Scratch*) noexcept nogil
    # Runs on the leader, once the steps whose buffers it uses have ended.
    Work (*begin)(const void* operands, Run*) noexcept nogil
    # Runs on any thread, for items [begin, end). NULL if `begin` does all the work.
    void (*compute)(
        const void* operands, const Run*, int64_t begin, int64_t end, int worker
    ) noexcept nogil

ctypedef struct Step:
    const StepKind* kind
    const void* operands
    # Sets of buffers. Neighbouring steps that do not depend on each other share a parallel range.
    uint64_t reads
    uint64_t writes

ctypedef struct Plan:
    int argument_count  # the first buffers, which each window brings
    int buffer_count
    int step_count
    int counted_experts  # the size that Run.expert_tokens needs
    bint invalid  # something did not fit, and the plan will not run
    Step steps[MAX_STEPS]
    size_t operand_words
    uint64_t operands[OPERAND_WORDS]

cdef void begin_plan(Plan* plan, int argument_count) noexcept nogil
cdef int new_buffer(Plan* plan) noexcept nogil
# Copies the operands into the plan, which must not move afterwards. Returns the copy, or NULL.
cdef const void* add_step(
    Plan* plan, const StepKind* kind, const void* operands, size_t size,
    uint64_t reads, uint64_t writes,
) noexcept nogil


cdef inline uint64_t buffer_set(int buffer) noexcept nogil:
    return 0 if buffer == NO_BUFFER else (<uint64_t>1) << buffer


cdef inline char* row_of(const Run* run, int buffer, size_t token, size_t row) noexcept nogil:
    cdef const Buffer* rows = &run.buffers[buffer]
    return rows.data + token * rows.token_stride + row * rows.row_stride


cdef inline float* worker_scratch(const Run* run, int worker) noexcept nogil:
    return run.worker_scratch + worker * run.worker_floats
