# What is known of one model's routed experts. One lock, in readers.pxd, guards all that changes.
from libc.stdint cimport int64_t, uint8_t

from moe_cpu.engine.plan cimport Plan
from moe_cpu.engine.runner cimport Engine
from moe_cpu.engine.streaming.system cimport pthread_cond_t, pthread_t
from moe_cpu.threads.team cimport Team

cdef enum:
    SECTOR = 4096  # a direct read's offset, size and address are multiples of it
    READERS = 8
    MOST_GUESSES = 256

cdef enum EntryState:
    ABSENT
    ARRIVING  # it has room, and is queued or being read
    RESIDENT

# One expert's part of one tensor: what is read, kept and evicted as a whole.
ctypedef struct Entry:
    EntryState state
    int pins  # of running windows
    bint is_unused  # since it was read
    Stack* stack
    Extent* extent
    Entry* next_queued
    double heat  # its uses, of which later ones count for more. It outlasts an eviction
    int64_t expected_turn  # up to which it is evicted only as a last resort

# A stretch of the arena. The stretches are listed in the order of their addresses.
ctypedef struct Extent:
    uint8_t* data
    size_t size
    Entry* owner  # NULL if it is free
    Extent* next

ctypedef struct File:
    int descriptor
    bint is_direct  # its reads bypass the page cache
    const char* path
    Stack* stacks  # by offset
    int stack_count

# A tensor of one or more experts.
ctypedef struct Stack:
    int64_t offset
    int64_t expert_bytes
    int experts
    int first_expert  # its id in the layer
    Entry* entries
    Layer* layer
    const File* file
    Stack* sibling  # the layer's next tensor
    int64_t used_turn

ctypedef struct Layer:
    int64_t index  # of its block
    int experts
    Stack* stacks
    Layer* next
    int64_t unreported_bytes  # read, and not yet in any engine's stats
    const Plan* router  # from x to ids and weights, or NULL
    int hidden
    int top_k

ctypedef struct Arena:
    uint8_t* memory  # NULL for a model that is only mapped
    size_t capacity
    size_t used  # extents cover this much from the start
    Extent* first
    Extent* last
    Extent* hand  # where the search for a victim goes on
    size_t resident_bytes

# Absent experts that the next layer will probably choose.
ctypedef struct Guess:
    int count
    int experts[MOST_GUESSES]
    double precision  # of recent guesses
    bint is_running  # on the engine below
    Engine* engine
    Team* team

ctypedef struct Cache:
    Arena arena
    Entry* entries
    size_t entry_count
    int64_t found_in_a_row  # entries of a mapped file that were in RAM at their first use
    double use_heat  # what one token's use adds to an entry's heat
    # A turn is a layer's work on some tokens: one window, or one for each of its tensors.
    int64_t turn
    Layer* layer  # whose turn it is
    bint is_in_sequence  # the turn before was the previous layer's
    Guess guess
    # Windows wait for the queued entries. Hints are read when nothing is queued.
    Entry* first_queued
    Entry* last_queued
    Entry** hints
    int hint_count
    int next_hint
    int most_hint_readers
    int hint_readers
    int reader_count
    pthread_t readers[READERS]
    bint is_closing
    int64_t failures  # of reads
    int64_t forks  # that lay behind the process in which all this was last valid
    pthread_cond_t has_work  # for the readers
    pthread_cond_t has_changed  # for windows: a read has ended, or pins were released


cdef inline int64_t file_offset(const Entry* entry) noexcept nogil:
    return entry.stack.offset + (entry - entry.stack.entries) * entry.stack.expert_bytes


cdef inline size_t padding_before(const Entry* entry) noexcept nogil:
    return file_offset(entry) % SECTOR


cdef inline size_t extent_size(const Stack* stack) noexcept nogil:
    """Enough at any offset, so that the entries of a stack can take each other's place."""
    return (stack.expert_bytes + 2 * SECTOR - 1) // SECTOR * SECTOR


cdef inline Entry* entry_of(const Stack* stack, int expert) noexcept nogil:
    """NULL if that expert of the layer lies in another tensor."""
    expert -= stack.first_expert
    return stack.entries + expert if 0 <= expert < stack.experts else NULL
