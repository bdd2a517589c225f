"""Notices when a mapped file is closed or changed, quickly enough to ask before every call."""
cimport cython
from libc.stdint cimport int64_t
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close

from moe_cpu.weights.faults cimport Damage

import os
import weakref

from moe_cpu.errors import ModelError


cdef extern from * nogil:
    """
    #if defined(__APPLE__)
    #define modified_nanoseconds(status) ((status)->st_mtimespec.tv_nsec)
    #elif defined(_WIN32)
    #define modified_nanoseconds(status) 0
    #else
    #define modified_nanoseconds(status) ((status)->st_mtim.tv_nsec)
    #endif
    """
    int64_t modified_nanoseconds(const struct_stat*)


cdef (int64_t, int64_t) size_and_time(int descriptor) noexcept nogil:
    cdef struct_stat status
    if fstat(descriptor, &status):
        return -1, 0
    return status.st_size, <int64_t>status.st_mtime * 1_000_000_000 + modified_nanoseconds(&status)


@cython.final
cdef class FileWatch:
    """What tensors and plans keep of a mapped file. It does not keep the file mapped."""
    cdef readonly object path
    cdef readonly int descriptor  # -1 once closed
    cdef readonly object tensors  # that lie in the file
    cdef object mapping
    cdef Damage damage
    cdef int64_t size, time

    def __cinit__(self, path, int descriptor, mapping):
        self.descriptor = -1
        self.path, self.descriptor = path, os.dup(descriptor)
        self.size, self.time = size_and_time(descriptor)
        self.tensors, self.mapping = weakref.WeakSet(), weakref.ref(mapping)
        self.damage = mapping.guard.damage

    def __dealloc__(self):
        if self.descriptor >= 0:
            close(self.descriptor)

    cpdef check_unchanged(self):
        """Raises ModelError if the file is open and has changed, or if a page of it was lost."""
        cdef int64_t size = self.size, time = self.time
        if self.descriptor >= 0:
            size, time = size_and_time(self.descriptor)
        if size != self.size or time != self.time:
            raise ModelError(
                self.path,
                "the file has changed since it was loaded" if size >= 0 else "the file is lost",
                "Load it again. To update a model that is in use, rename a new file over it",
            )
        if self.damage.has_occurred():
            raise ModelError(
                self.path,
                "a part of the file could not be read, as it was cut off or its disk failed",
                "Check the disk and the file, and load the model again",
            )

    def checked_mapping(self):
        """The mapping, which stays readable while the caller holds it. Raises ModelError."""
        mapping = self.mapping()
        if self.descriptor < 0 or mapping is None:
            raise ModelError(self.path, "the model is closed", "Load it again")
        self.check_unchanged()
        return mapping

    def close(self):
        """The file is unmapped once running jobs, and arrays that a user holds, let go of it."""
        for tensor in list(self.tensors):
            tensor.refuse(ModelError(self.path, "the model is closed", "Load it again"))
        if self.descriptor >= 0:
            close(self.descriptor)
        self.descriptor = -1
