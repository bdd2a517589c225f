# What threads do in each stage of a window. Every output value has one owner.


cdef inline bint is_tiled(const Work* work, const Matrix* matrix, int tokens) noexcept nogil:
    return tokens > work.guard or matrix.width % matrix.format.coding.block_weights != 0


cdef inline float* seat_scratch(const Work* work, int seat) noexcept nogil:
    return work.seats + seat * work.seat_floats


cdef inline int rows_per_pass(int tokens) noexcept nogil:
    return SEAT_FLOATS // tokens // PIECE * PIECE


cdef inline Ahead rows_ahead(const uint8_t* rows) noexcept nogil:
    return Ahead(rows, NULL, 0)


cdef void project(
    const Work* work, const Matrix* matrix, int expert, int row, int count,
    const uint32_t** x, int tokens, float* out, size_t out_stride, Ahead ahead,
) noexcept nogil:
    """Some rows of one expert's matrix times the tokens, with its scale and bias."""
    cdef Product product = product_of(matrix, expert, row, count)
    cdef int t
    product.x = x
    product.tokens = tokens
    product.tiled = is_tiled(work, matrix, tokens)
    product.out = out
    product.out_stride = out_stride
    product.ahead = ahead
    product.linear = work.linear
    work.kernels.multiply(&product)
    if matrix.bias or matrix.scale:
        for t in range(tokens):
            work.kernels.scale_and_shift(
                out + t * out_stride,
                count,
                matrix.scale[expert] if matrix.scale else 1,
                matrix.bias + <size_t>expert * matrix.rows + row if matrix.bias else NULL,
            )


cdef void prepare_tokens(void* context, int64_t begin, int64_t end, int seat) noexcept nogil:
    cdef const Work* work = <Work*>context
    cdef const Input* prepared
    cdef int i
    for i in range(work.input_count):
        prepared = &work.inputs[i]
        work.kernels.prepare(
            prepared.format, work.x + begin * work.width, end - begin, work.width,
            prepared.data + begin * prepared.stride, prepared.stride,
        )


cdef inline int first_token(const Work* work, int64_t batch) noexcept nogil:
    """Of the nearly equal batches in which all the tokens meet a dense matrix."""
    return batch * work.tokens // ceil_div(work.tokens, MAX_BATCH)


cdef inline bint gates_shared_expert(const Work* work) noexcept nogil:
    return work.out != NULL and work.operands.shared_gate.data != NULL


cdef inline int dense_piece(const Work* work) noexcept nogil:
    """As few rows as fill a kernel, since a router has few rows to share out."""
    return PIECE if work.tokens > work.guard else work.kernels.lanes


cdef inline int dense_units(const Work* work) noexcept nogil:
    """Per batch: the pieces of the projection, then the shared expert's gate."""
    return ceil_div(work.operands.projection.rows, dense_piece(work)) + gates_shared_expert(work)


cdef void project_dense(
    const Work* work, const Matrix* matrix, int batch, int row, int end_row, float* out
) noexcept nogil:
    cdef const uint32_t* x[MAX_BATCH]
    cdef const Input* prepared = input_for(work, matrix)
    cdef int t, first = first_token(work, batch), tokens = first_token(work, batch + 1) - first
    for t in range(tokens):
        x[t] = prepared.data + (first + t) * prepared.stride
    out += <size_t>first * matrix.rows + row
    project(
        work, matrix, 0, row, end_row - row, x, tokens, out, matrix.rows,
        rows_ahead(row_address(matrix, 0, end_row) if end_row < matrix.rows else NULL),
    )


cdef void project_tokens(void* context, int64_t begin, int64_t end, int seat) noexcept nogil:
    cdef const Work* work = <Work*>context
    cdef const Matrix* matrix = &work.operands.projection
    cdef int64_t batch, row, end_row, units = dense_units(work)
    for batch in range(begin // units, ceil_div(end, units)):
        row = max(0, begin - batch * units) * dense_piece(work)
        end_row = min((end - batch * units) * dense_piece(work), matrix.rows)
        if row < end_row:
            project_dense(work, matrix, batch, row, end_row, work.projected)
        if gates_shared_expert(work) and end >= (batch + 1) * units:
            project_dense(work, &work.operands.shared_gate, batch, 0, 1, work.shared_weights)


cdef void route_tokens(void* context, int64_t begin, int64_t end, int seat) noexcept nogil:
    cdef const Work* work = <Work*>context
    cdef int experts = work.operands.projection.rows
    cdef int64_t token
    for token in range(begin, end):
        select_experts(
            work.kernels, &work.operands.selection, work.projected + token * experts, experts,
            seat_scratch(work, seat),
            work.ids + token * work.top_k, work.weights + token * work.top_k,
        )
    if gates_shared_expert(work):
        work.kernels.score(
            SIGMOID, work.shared_weights + begin, 0, work.shared_weights + begin, end - begin
        )


cdef void project_slots(
    const Work* work, const Batch* batch, const Matrix* matrix, int row, int count,
    float* out, const uint8_t* next_rows,
) noexcept nogil:
    cdef const uint32_t* x[MAX_BATCH]
    cdef const Input* prepared = input_for(work, matrix)
    cdef int t
    for t in range(batch.tokens):
        x[t] = prepared.data + work.slot_token[batch.first_slot + t] * prepared.stride
    project(
        work, matrix, batch.expert, row, count, x, batch.tokens, out, count, rows_ahead(next_rows)
    )
    if batch.bank.weights_input:  # the matrix is linear, and such banks have no bias
        for t in range(batch.tokens):
            work.kernels.scale_and_shift(
                out + t * count, count, work.slot_weight[batch.first_slot + t], NULL
            )


cdef void gate_up_rows(
    const Work* work, const Batch* batch, int row, int count, float* seat, const uint8_t* next_rows
) noexcept nogil:
    cdef const Bank* bank = batch.bank
    cdef float* gate = seat + SEAT_FLOATS if bank.gate.data else NULL
    if gate:
        project_slots(
            work, batch, &bank.gate, row, count, gate, row_address(&bank.up, batch.expert, row)
        )
    project_slots(work, batch, &bank.up, row, count, seat, next_rows)
    work.kernels.activate(bank.activation, gate, seat, batch.tokens * count)
    work.kernels.prepare(
        &bank.down.format, seat, batch.tokens, count,
        batch.hidden + prepared_words(&bank.down, row), hidden_stride(bank),
    )


cdef void project_hidden(
    const Work* work, const Batch* batch, int row, int count,
    float* out, size_t out_stride, Ahead ahead,
) noexcept nogil:
    cdef const uint32_t* x[MAX_BATCH]
    cdef size_t stride = hidden_stride(batch.bank)
    cdef int t
    for t in range(batch.tokens):
        x[t] = batch.hidden + t * stride
    project(
        work, &batch.bank.down, batch.expert, row, count, x, batch.tokens, out, out_stride, ahead
    )


cdef inline float* partials_of(const Work* work, const Batch* batch) noexcept nogil:
    return work.partials + <size_t>batch.first_slot * work.width


cdef inline const uint8_t* first_read(const Batch* batch, int row, bint is_down) noexcept nogil:
    cdef const Bank* bank = batch.bank
    return row_address(
        &bank.down if is_down else &bank.gate if bank.gate.data else &bank.up, batch.expert, row
    )


cdef inline int rows_in_stage(const Batch* batch, bint is_down) noexcept nogil:
    return batch.bank.down.rows if is_down else batch.bank.up.rows


cdef inline void for_claimed_rows(
    const Work* work, int64_t begin, int64_t end, int seat, bint is_down
) noexcept nogil:
    """Runs the pieces whose first unit lies in [begin, end). The next claim will likely follow."""
    cdef const Batch* batch
    cdef const uint8_t* next_rows
    cdef int64_t row, end_row, count
    cdef int middle, index = 0, limit = work.batch_count
    while limit - index > 1:
        middle = (index + limit) // 2
        if work.batches[middle].first_unit <= begin:
            index = middle
        else:
            limit = middle
    while index < work.batch_count and work.batches[index].first_unit < end:
        batch = work.batches + index
        row = ceil_div(max(0, begin - batch.first_unit), batch.piece_units) * PIECE
        end_row = min(
            ceil_div(end - batch.first_unit, batch.piece_units) * PIECE,
            rows_in_stage(batch, is_down),
        )
        while row < end_row:
            count = min(end_row - row, rows_per_pass(batch.tokens))
            if row + count < rows_in_stage(batch, is_down):
                next_rows = first_read(batch, row + count, is_down)
            elif index + 1 < work.batch_count:
                next_rows = first_read(batch + 1, 0, is_down)
            else:
                next_rows = NULL
            if is_down:
                project_hidden(
                    work, batch, row, count, partials_of(work, batch) + row, work.width,
                    rows_ahead(next_rows),
                )
            else:
                gate_up_rows(work, batch, row, count, seat_scratch(work, seat), next_rows)
            row += count
        index += 1


cdef void gate_up(void* context, int64_t begin, int64_t end, int seat) noexcept nogil:
    for_claimed_rows(<Work*>context, begin, end, seat, False)


cdef void down(void* context, int64_t begin, int64_t end, int seat) noexcept nogil:
    for_claimed_rows(<Work*>context, begin, end, seat, True)


cdef inline float* output_of(const Work* work, int slot) noexcept nogil:
    return work.out + <size_t>work.slot_token[slot] * work.width


cdef void add_slots(
    const Work* work, const Batch* batch, int column, int count, const float* values, size_t stride
) noexcept nogil:
    cdef int t, slot
    for t in range(batch.tokens):
        slot = batch.first_slot + t
        work.kernels.accumulate(
            output_of(work, slot) + column,
            values + t * stride,
            count,
            1 if batch.bank.weights_input else work.slot_weight[slot],
        )


cdef Ahead after_down(
    const Work* work, const Batch* batch, int column, int count, Region* regions
) noexcept nogil:
    """The output that a batch is added to, and what the next batch reads."""
    cdef const Batch* following = batch + 1
    cdef int t
    for t in range(batch.tokens):
        regions[t] = Region(output_of(work, batch.first_slot + t) + column, 4 * count)
    if following == work.batches + work.batch_count:
        return Ahead(NULL, regions, batch.tokens)
    regions[batch.tokens] = Region(
        following.hidden, 4 * following.tokens * hidden_stride(following.bank)
    )
    return Ahead(first_read(following, column, True), regions, batch.tokens + 1)


cdef void sum_experts(void* context, int64_t begin, int64_t end, int seat) noexcept nogil:
    """Owns pieces of the output's columns, and adds the experts to them in order."""
    cdef const Work* work = <Work*>context
    cdef const Batch* batch
    cdef Region regions[MAX_BATCH + 1]
    cdef Ahead ahead
    cdef float* scratch = seat_scratch(work, seat)
    cdef int index, token, count, column = begin * PIECE, end_column = min(end * PIECE, work.width)
    while column < end_column:
        count = end_column - column
        if work.partials == NULL:
            count = min(count, 2 * rows_per_pass(MAX_BATCH))
        for token in range(work.tokens):
            memset(work.out + <size_t>token * work.width + column, 0, 4 * <size_t>count)
        for index in range(work.batch_count):
            batch = work.batches + index
            if work.partials:
                add_slots(work, batch, column, count, partials_of(work, batch) + column, work.width)
                continue
            ahead = after_down(work, batch, column, count, regions)
            project_hidden(work, batch, column, count, scratch, count, ahead)
            add_slots(work, batch, column, count, scratch, count)
        column += count
