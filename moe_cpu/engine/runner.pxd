# Runs windows: a plan on some tokens.
from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport int64_t

from moe_cpu.engine.layer_stats cimport StatsByLayer
from moe_cpu.engine.plan cimport MAX_ARGUMENTS, Buffer, Plan, Stats, Status
from moe_cpu.engine.scratch cimport Scratch
from moe_cpu.kernels.interface cimport Kernels
from moe_cpu.threads.team cimport Loan, Team

ctypedef struct Window:
    const Plan* plan
    int tokens
    int top_k  # slots for each token. A slot is one token's use of one expert
    Buffer arguments[MAX_ARGUMENTS]
    int64_t cancelled  # any thread may set it, with shared_store; the window ends after its step

ctypedef struct Engine:
    const Kernels* kernels  # the table whose formats the plans' matrices hold
    int guard
    bint linear
    PyThread_type_lock lock  # its holder may run windows, and use the rest
    Scratch scratch
    Stats stats
    StatsByLayer stats_by_layer
    int64_t* expert_tokens
    int counted_experts

# A window on a host's threads. After `begin_loan`, each of them calls `join_loan(&loan, ...)`.
ctypedef struct LentWindow:
    Loan loan
    Engine* engine
    Window* window
    Status status

cdef Engine* new_engine(const Kernels* kernels, int guard, bint linear) noexcept nogil  # or NULL
cdef void free_engine(Engine* engine) noexcept nogil
# The caller leads `team`, and holds the engine's lock unless no other thread uses the engine.
cdef Status run_window(Engine* engine, Window* window, Team* team) noexcept nogil
cdef void begin_loan(LentWindow* lent, Engine* engine, Window* window, Team* team) noexcept nogil
