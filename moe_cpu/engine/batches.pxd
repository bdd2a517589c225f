# A window's slots, sorted by expert into batches, and how a step shares out their rows.
from libc.stdint cimport int64_t, uint8_t, uint32_t

from moe_cpu.engine.plan cimport Matrix, Norm, Run, Work
from moe_cpu.engine.products cimport RowRange
from moe_cpu.kernels.interface cimport Activation

cdef enum Part:
    GATE_PART
    UP_PART
    DOWN_PART
    PART_COUNT

cdef enum:
    MAX_EXPERT_SETS = 3

# Experts of one shape, and who uses them: a layer's routed experts, or its shared one.
ctypedef struct ExpertSet:
    Matrix matrices[<int>PART_COUNT]  # a lone projection by expert is UP_PART
    Activation activation
    bint weights_input  # a slot's weight multiplies the expert's input, not its output
    int ids  # a buffer of int32 for each slot; -1 skips one. NO_BUFFER gives each token expert 0
    int weights  # a buffer of floats for each slot. NO_BUFFER means ones
    int inputs[2]  # the buffers that were prepared for gate and for up
    Norm output_norm  # of each slot's output, before its weight applies
    bint is_uncounted  # the stats leave out which of these experts the tokens chose

ctypedef struct Slot:
    int token
    int rank  # among the token's slots
    float weight

# Up to MAX_BATCH slots of one expert.
ctypedef struct Batch:
    const ExpertSet* experts
    const uint8_t* weights[<int>PART_COUNT]  # where this expert's matrices lie
    int expert
    int tokens
    const Slot* slots
    uint32_t* activations  # prepared for the down projection
    # In the step that is running: the first of its units, and those of ROW_BLOCK rows.
    int64_t first_unit
    int64_t block_units

# What the group step writes. Outputs are added in the order of the batches.
ctypedef struct Batches:
    Batch* items
    int count
    Slot* slots
    size_t most_slots  # that the window's size allows
    # Those that the running step computes: all of them, unless they are streamed. See fetch.pxd.
    Batches* wave
    bint is_first  # of a wave: none of its step came before it
    void* fetch

# A thread's way through the rows that it has claimed.
ctypedef struct Claim:
    const Batches* batches
    Part part  # UP_PART stands for gate and up
    int64_t begin
    int64_t end
    int end_row
    # Set by next_rows.
    const Batch* batch
    int row
    int count
    const uint8_t* upcoming  # the weights that will probably be read after these, or NULL

# For the leader: gives each block of rows as many units as it costs, and adds them to the stats.
cdef Work share_rows(Run* run, Batches* batches, Part part) noexcept nogil
cdef Claim claim_rows(const Batches* batches, Part part, int64_t begin, int64_t end) noexcept nogil
# Moves on to at most `rows_per_pass` rows of one batch. False when none is left.
cdef bint next_rows(Claim* claim) noexcept nogil


cdef inline Batches* batches_in(const Run* run, int buffer) noexcept nogil:
    return <Batches*>run.buffers[buffer].data


cdef inline const Batches* wave_in(const Run* run, int buffer) noexcept nogil:
    return batches_in(run, buffer).wave


cdef inline size_t slot_count(const Run* run, const ExpertSet* experts) noexcept nogil:
    return <size_t>run.tokens * (run.top_k if experts.ids >= 0 else 1)


cdef inline const Matrix* matrix_of(const Batch* batch, Part part) noexcept nogil:
    return &batch.experts.matrices[<int>part]


cdef inline RowRange batch_rows(const Batch* batch, Part part, int row, int count) noexcept nogil:
    return RowRange(matrix_of(batch, part), batch.weights[<int>part], batch.expert, row, count)


cdef inline const uint8_t* row_address(const Batch* batch, Part part, int row) noexcept nogil:
    return batch.weights[<int>part] + row * matrix_of(batch, part).row_stride
