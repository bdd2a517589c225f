"""A model's cache, for Python, which describes the model once. No window needs Python."""
cimport cython
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport calloc, free
from posix.unistd cimport close

from moe_cpu.engine.builder cimport PlanBuilder
from moe_cpu.engine.runner cimport free_engine, new_engine
from moe_cpu.engine.streaming.arena cimport evict_all
from moe_cpu.engine.streaming.cache cimport *
from moe_cpu.engine.streaming.readers cimport *
from moe_cpu.engine.streaming.views cimport View, add_view, remove_view
from moe_cpu.threads.team cimport free_team, new_team

import os

from moe_cpu.engine.streaming.readers import latest_failure

READER_COUNT = READERS
SECTOR_BYTES = SECTOR


cdef void* zeroed(size_t count, size_t size) except NULL:
    cdef void* memory = calloc(count + 1, size)
    if memory == NULL:
        raise MemoryError("the table of a model's experts could not be allocated")
    return memory


@cython.final
@cython.no_gc_clear
cdef class ExpertCache:
    """Takes the descriptions of layout.py. Without an `arena`, the weights are only mapped."""
    cdef Cache cache
    cdef File* files
    cdef int file_count
    cdef Layer* layers
    cdef Stack* stacks
    cdef dict positions  # of layers, by index
    cdef list owners  # of what the structs point to
    cdef object __weakref__

    def __cinit__(self, list files not None, list layers not None, uint8_t[::1] arena):
        self.owners = [files, layers, arena]
        self.positions = {layer.block: position for position, layer in enumerate(layers)}
        self.files = <File*>zeroed(len(files), sizeof(File))
        self.layers = <Layer*>zeroed(len(layers), sizeof(Layer))
        self.describe_files(files)
        self.describe_layers(layers)
        self.describe_tensors(layers)
        self.cache.use_heat = self.cache.turn = 1
        if arena is not None:
            self.cache.arena.memory, self.cache.arena.capacity = &arena[0], arena.shape[0]
            self.cache.hints = <Entry**>zeroed(self.cache.entry_count, sizeof(Entry*))
            lock_caches()
            start_readers(&self.cache)
            unlock_caches()

    def __dealloc__(self):
        cdef int number
        stop_readers(&self.cache)
        evict_all(&self.cache)
        free_engine(self.cache.guess.engine)
        free_team(self.cache.guess.team)
        free(self.cache.hints)
        free(self.cache.entries)
        free(self.stacks)
        free(self.layers)
        for number in range(self.file_count):
            if self.files[number].descriptor >= 0:
                close(self.files[number].descriptor)
        free(self.files)

    cdef describe_files(self, list files):
        cdef int number
        for number, file in enumerate(files):
            path = os.fsencode(file.path)
            self.owners.append(path)
            descriptor = -1 if file.descriptor is None else os.dup(file.descriptor)
            self.files[number] = File(descriptor, file.is_direct, path, NULL, 0)
            self.file_count += 1

    cdef describe_layers(self, list layers):
        cdef Guess* guess = &self.cache.guess
        cdef PlanBuilder plan
        cdef Layer* target = self.layers
        for layer in layers:
            target.index = layer.block
            target.next = NULL if layer is layers[len(layers) - 1] else target + 1
            if (router := layer.router) is not None:
                plan, target.hidden, target.top_k = router.plan, router.hidden, router.top_k
                if guess.engine == NULL:
                    guess.engine, guess.team = new_engine(plan.kernels, 2, False), new_team(1, 0)
                target.router = &plan.plan if guess.engine and guess.team else NULL
            target += 1

    cdef describe_tensors(self, list layers):
        tensors = sorted([(t, n) for n, layer in enumerate(layers) for t in layer.tensors])
        self.cache.entry_count = sum([tensor.experts for tensor, _ in tensors])
        self.cache.entries = <Entry*>zeroed(self.cache.entry_count, sizeof(Entry))
        self.stacks = <Stack*>zeroed(len(tensors), sizeof(Stack))
        cdef Entry* entries = self.cache.entries + self.cache.entry_count
        cdef Stack* stack = self.stacks + len(tensors)
        cdef File* file
        cdef Layer* owner
        cdef int expert, position
        for tensor, position in reversed(tensors):  # since each goes to the front of two lists
            file, owner = self.files + <int>tensor.file, self.layers + position
            stack -= 1
            entries -= <int>tensor.experts
            stack[0] = Stack(
                tensor.offset, tensor.expert_bytes, tensor.experts, tensor.first_expert,
                entries, owner, file, owner.stacks, 0,
            )
            owner.stacks = file.stacks = stack
            file.stack_count += 1
            owner.experts = max(owner.experts, stack.first_expert + stack.experts)
            for expert in range(stack.experts):
                entries[expert].stack = stack

    @property
    def resident_bytes(self):
        lock_caches()
        cdef size_t size = self.cache.arena.resident_bytes
        unlock_caches()
        return size

    cdef void load_stack(self, Stack* stack, const int64_t[::1] experts) noexcept nogil:
        cdef Entry* entry
        cdef Py_ssize_t index
        for index in range(experts.shape[0]):
            entry = entry_of(stack, experts[index])
            if entry:
                entry.heat += self.cache.use_heat
                request(&self.cache, entry)
                entry.is_unused = False
        wake_reader(&self.cache)
        for index in range(stack.experts):
            while stack.entries[index].state == ARRIVING:
                wait_for_change(&self.cache)

    def load(self, index, const int64_t[::1] experts not None):
        """Reads some experts of a layer, which count as used once. They are to fit the arena."""
        cdef Stack* stack = self.layers[<int>self.positions[index]].stacks
        cdef int64_t failures
        with nogil:
            lock_caches()
            failures = self.cache.failures
            while stack and start_readers(&self.cache):
                self.load_stack(stack, experts)
                stack = stack.sibling
            failures = self.cache.failures - failures
            unlock_caches()
        if failures:
            raise latest_failure()


@cython.final
@cython.no_gc_clear
cdef class Attachment:
    """While it lives, weights at these addresses are those of the cache's file from `offset` on.

    It must outlive the windows that read them, and die before the addresses are used again.
    """
    cdef readonly ExpertCache cache
    cdef View view

    def __cinit__(
        self, ExpertCache cache not None, int file, size_t address, size_t size, int64_t offset
    ):
        self.cache = cache
        self.view = View(<uint8_t*>address, size, offset, &cache.cache, cache.files + file, NULL)
        lock_caches()
        add_view(&self.view)
        unlock_caches()

    def __dealloc__(self):
        lock_caches()
        remove_view(&self.view)
        unlock_caches()
