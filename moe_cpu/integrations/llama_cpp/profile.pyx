"""How the time divides between our steps and ggml's operations. profile.pxd has the interface."""
from libc.stdio cimport fprintf, snprintf, stderr
from libc.stdlib cimport atexit
from libc.string cimport memset

from moe_cpu.engine.plan cimport STEP_NAMES
from moe_cpu.integrations.llama_cpp.ggml cimport MAX_OPERATIONS, build
from moe_cpu.threads.team cimport shared_add, shared_load, shared_store

from moe_cpu.engine.scheduler import STEP_KEYS

cdef enum:
    ROWS = STEP_NAMES + MAX_OPERATIONS

# Our steps, then ggml's operations. The names are copies, as Python and ggml may be gone at exit.
cdef int64_t totals[ROWS]
cdef int64_t is_named[ROWS]
cdef char names[ROWS][32]


cdef void set_name(int row, const char* name) noexcept nogil:
    if shared_add(&is_named[row], 1) == 0:
        snprintf(names[row], sizeof(names[row]), "%s", name)


cdef void add_to_operation(int op, int64_t nanoseconds) noexcept nogil:
    if op < MAX_OPERATIONS:
        set_name(STEP_NAMES + op, build.operation_name(op))
        shared_add(&totals[STEP_NAMES + op], nanoseconds)


cdef void move_to_profile(Stats* stats) noexcept nogil:
    cdef int step
    for step in range(STEP_NAMES):
        shared_add(&totals[step], stats.nanoseconds[step])
    memset(stats, 0, sizeof(Stats))


cdef void print_profile() noexcept nogil:
    """The longest first."""
    cdef int64_t total = 0
    cdef int row, longest
    for row in range(ROWS):
        total += shared_load(&totals[row])
    while total:
        longest = 0
        for row in range(ROWS):
            longest = row if shared_load(&totals[row]) > shared_load(&totals[longest]) else longest
        if totals[longest] == 0:
            return
        fprintf(
            stderr, "moe_cpu profile: %-7s %-18s %9.3f s %5.1f%%\n",
            <const char*>"moe_cpu" if longest < STEP_NAMES else <const char*>"ggml",
            names[longest], totals[longest] / 1e9, 100.0 * totals[longest] / total,
        )
        shared_store(&totals[longest], 0)


cdef int print_profile_at_exit() except -1:
    for step, name in enumerate(STEP_KEYS):
        set_name(step, name.encode())
    return atexit(print_profile)
