# The totals that MOE_CPU_PROFILE prints at exit. Any thread may add to them.
from libc.stdint cimport int64_t

from moe_cpu.engine.plan cimport Stats


cdef int print_profile_at_exit() except -1
cdef void add_to_operation(int op, int64_t nanoseconds) noexcept nogil
cdef void move_to_profile(Stats* stats) noexcept nogil  # and zeroes them
