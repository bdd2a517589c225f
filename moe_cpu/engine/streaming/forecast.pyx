"""Heat, and hints for the readers. forecast.pxd has the interface."""
from libc.stdint cimport int32_t, int64_t

from moe_cpu.engine.plan cimport SUCCEEDED
from moe_cpu.engine.runner cimport Window, run_window
from moe_cpu.engine.streaming.cache cimport *
from moe_cpu.engine.streaming.readers cimport lock_caches, unlock_caches, wake_reader

cdef enum:
    MOST_DECODED_TOKENS = 8  # a window of more is taken for a prompt
    SHARE_FOR_HINTS = 8  # hints take up to this part of the arena
    GUESS_READERS = 3  # few, since a read that has started cannot be withdrawn
    TRIAL_PERIOD = 7  # turns between the guesses that show whether guessing has come to pay

cdef double HEAT_GROWTH = 2 ** (1 / 16.0)  # for each pass, so a use counts half after 16 tokens
cdef double MOST_HEAT = 1e100
cdef double LEAST_PRECISION = 0.5
cdef double PRECISION_RATE = 1 / 64.0


cdef inline bint needs_most(const Layer* layer, const Choice* choice) noexcept nogil:
    return choice.tokens > MOST_DECODED_TOKENS and 2 * choice.count > layer.experts


cdef bint includes(const int* experts, int count, int expert) noexcept nogil:
    cdef int index
    for index in range(count):
        if experts[index] == expert:
            return True
    return False


cdef void cool_down(Cache* cache) noexcept nogil:
    """Raising the heat of later uses does that without a visit to each entry."""
    cdef size_t index
    cache.use_heat *= HEAT_GROWTH
    if cache.use_heat > MOST_HEAT:
        for index in range(cache.entry_count):
            cache.entries[index].heat /= cache.use_heat
        cache.use_heat = 1


cdef void score_guess(Guess* guess, const Choice* choice) noexcept nogil:
    cdef int index
    for index in range(guess.count):
        guess.precision += PRECISION_RATE * (
            includes(choice.experts, choice.count, guess.experts[index]) - guess.precision
        )


cdef void begin_window(Cache* cache, Stack* stack, Choice* choice) noexcept nogil:
    cdef Layer* layer = stack.layer
    cache.hint_count = 0
    choice.starts_turn = layer != cache.layer or stack.used_turn == cache.turn
    if not choice.starts_turn:
        return
    if cache.layer and layer.index <= cache.layer.index and not needs_most(layer, choice):
        cool_down(cache)
    cache.is_in_sequence = cache.layer != NULL and cache.layer.next == layer
    if cache.is_in_sequence:
        score_guess(&cache.guess, choice)
    cache.layer, cache.guess.count = layer, 0
    cache.turn += 1


cdef void count_use(Cache* cache, Entry* entry, int tokens, const Choice* choice) noexcept nogil:
    """A window counts as one token, and a prompt's windows do not add up. So they displace only
    each other's experts, and those that decoding has not used for long."""
    cdef double heat = cache.use_heat * tokens / choice.tokens
    if needs_most(entry.stack.layer, choice):
        entry.heat = max(entry.heat, heat)
    else:
        entry.heat += heat
    entry.expected_turn, entry.stack.used_turn = cache.turn, cache.turn


cdef void hint(Cache* cache, Entry* entry, int64_t turn, int64_t* room) noexcept nogil:
    if entry == NULL or room[0] < entry.stack.expert_bytes:
        return
    entry.expected_turn = turn
    if entry.state == ABSENT or entry.is_unused:
        room[0] -= entry.stack.expert_bytes
    if entry.state == ABSENT and <size_t>cache.hint_count < cache.entry_count:
        cache.hints[cache.hint_count] = entry
        cache.hint_count += 1


cdef bint is_absent(const Layer* layer, int expert) noexcept nogil:
    cdef const Stack* stack = layer.stacks
    while stack and (entry_of(stack, expert) == NULL or entry_of(stack, expert).state != ABSENT):
        stack = stack.sibling
    return stack != NULL


cdef inline const Layer* next_layer(const Cache* cache) noexcept nogil:
    """Only while layers run in order, so that a lone call reads nothing but its own experts."""
    return cache.layer.next if cache.is_in_sequence else NULL


cdef inline bint guessing_pays(const Cache* cache) noexcept nogil:
    return cache.guess.precision >= LEAST_PRECISION


cdef void guess_next_layer(
    Cache* cache, const Choice* choice, const Buffer* x, int width
) noexcept nogil:
    """Runs the next layer's router on this layer's input, which is much like its own."""
    cdef const Layer* layer = next_layer(cache)
    if not (
        layer and layer.router and layer.hidden == width and choice.starts_turn
        and choice.tokens <= MOST_DECODED_TOKENS and choice.tokens * layer.top_k <= MOST_GUESSES
        and (guessing_pays(cache) or cache.turn % TRIAL_PERIOD == 0) and not cache.guess.is_running
    ):
        return
    cdef Guess* guess = &cache.guess
    cdef int32_t[MOST_GUESSES] ids
    cdef float[MOST_GUESSES] weights
    cdef Window window
    cdef int rank, token, expert
    window.plan, window.cancelled = layer.router, 0
    window.tokens, window.top_k = choice.tokens, layer.top_k
    window.arguments[0] = x[0]
    window.arguments[1] = Buffer(<char*>ids, 4 * layer.top_k, 0)
    window.arguments[2] = Buffer(<char*>weights, 4 * layer.top_k, 0)
    guess.is_running = True
    unlock_caches()
    cdef bint has_routed = run_window(guess.engine, &window, guess.team) == SUCCEEDED
    lock_caches()
    guess.is_running, guess.count = False, 0
    for rank in range(layer.top_k if has_routed else 0):
        for token in range(choice.tokens):
            expert = ids[token * layer.top_k + rank]
            if is_absent(layer, expert) and not includes(guess.experts, guess.count, expert):
                guess.experts[guess.count] = expert
                guess.count += 1


cdef void hint_rest_of_layer(
    Cache* cache, const Layer* layer, const Choice* choice, int64_t* room
) noexcept nogil:
    """A host may run each of a layer's tensors in a window of its own."""
    cdef const Stack* stack = layer.stacks
    cdef int index
    while stack:
        for index in range(choice.count if stack.used_turn != cache.turn else 0):
            hint(cache, entry_of(stack, choice.experts[index]), cache.turn, room)
        stack = stack.sibling


cdef void hint_whole_layer(Cache* cache, const Layer* layer, int64_t* room) noexcept nogil:
    cdef const Stack* stack = layer.stacks
    cdef int index
    while stack:
        for index in range(stack.experts):
            hint(cache, stack.entries + index, cache.turn + 1, room)
        stack = stack.sibling


cdef void hint_guess(Cache* cache, const Layer* layer, int64_t* room) noexcept nogil:
    cdef const Stack* stack
    cdef int index
    for index in range(cache.guess.count):
        stack = layer.stacks
        while stack:
            hint(cache, entry_of(stack, cache.guess.experts[index]), cache.turn + 1, room)
            stack = stack.sibling


cdef void read_ahead(Cache* cache, const Layer* layer, const Choice* choice) noexcept nogil:
    cdef const Layer* following = next_layer(cache)
    cdef int64_t room = cache.arena.capacity // SHARE_FOR_HINTS
    cache.hint_count, cache.next_hint, cache.most_hint_readers = 0, 0, READERS
    hint_rest_of_layer(cache, layer, choice, &room)
    if following and needs_most(layer, choice):
        hint_whole_layer(cache, following, &room)
    elif following and guessing_pays(cache) and cache.hint_count == 0:
        cache.most_hint_readers = GUESS_READERS
        hint_guess(cache, following, &room)
    wake_reader(cache)
