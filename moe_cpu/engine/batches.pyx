"""Shares the rows of a window's batches among threads. batches.pxd has the interface."""
from moe_cpu.engine.plan cimport MICROSECOND
from moe_cpu.engine.products cimport ROW_BLOCK, count_product, row_cost, rows_per_pass
from moe_cpu.kernels.interface cimport ceil_div


cdef inline Part first_part(const Batch* batch, Part part) noexcept nogil:
    return GATE_PART if part == UP_PART and batch.weights[<int>GATE_PART] else part


cdef Work share_rows(Run* run, Batches* batches, Part part) noexcept nogil:
    cdef Batch* batch
    cdef int64_t units = 0
    cdef int index, read
    for index in range(batches.count):
        batch = batches.items + index
        batch.first_unit, batch.block_units = units, 0
        for read in range(<int>first_part(batch, part), <int>part + 1):
            batch.block_units += ROW_BLOCK * row_cost(matrix_of(batch, <Part>read), batch.tokens)
            count_product(run, matrix_of(batch, <Part>read), batch.tokens)
        units += batch.block_units * ceil_div(matrix_of(batch, part).rows, ROW_BLOCK)
    # Each claim interrupts a stream of weights, so the last ones are as large as balance allows.
    cdef int64_t least = min(units // (32 * run.threads), 32 * <int64_t>MICROSECOND)
    return Work(units, 1, max(least, <int64_t>MICROSECOND))


cdef void enter_batch(Claim* claim, const Batch* batch) noexcept nogil:
    """A block belongs to the claim that holds its first unit."""
    claim.batch, claim.count = batch, 0
    claim.row = ROW_BLOCK * ceil_div(max(0, claim.begin - batch.first_unit), batch.block_units)
    claim.end_row = min(
        ROW_BLOCK * ceil_div(claim.end - batch.first_unit, batch.block_units),
        matrix_of(batch, claim.part).rows,
    )


cdef Claim claim_rows(const Batches* batches, Part part, int64_t begin, int64_t end) noexcept nogil:
    cdef Claim claim
    cdef int middle, index = 0, limit = batches.count
    while limit - index > 1:
        middle = (index + limit) // 2
        if batches.items[middle].first_unit <= begin:
            index = middle
        else:
            limit = middle
    claim.batches, claim.part, claim.begin, claim.end = batches, part, begin, end
    enter_batch(&claim, batches.items + index)
    return claim


cdef bint next_rows(Claim* claim) noexcept nogil:
    cdef const Batch* last = claim.batches.items + claim.batches.count - 1
    claim.row += claim.count
    while claim.row >= claim.end_row:
        if claim.batch == last or claim.batch[1].first_unit >= claim.end:
            return False
        enter_batch(claim, claim.batch + 1)
    cdef const Batch* batch = claim.batch
    claim.count = min(claim.end_row - claim.row, rows_per_pass(batch.tokens))
    if claim.row + claim.count < matrix_of(batch, claim.part).rows:
        claim.upcoming = row_address(batch, first_part(batch, claim.part), claim.row + claim.count)
    elif batch != last:
        claim.upcoming = row_address(batch + 1, first_part(batch + 1, claim.part), 0)
    else:
        claim.upcoming = NULL
    return True
