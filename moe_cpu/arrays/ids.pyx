"""Checks expert ids and narrows them to int32 in one pass, which NumPy cannot."""
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy


def narrow_ids(wide, narrow, int64_t experts):
    """Returns the flat index of the first id outside -1 .. experts - 1, or else -1."""
    cdef Py_buffer source, target
    cdef Py_ssize_t index, bad = -1
    cdef int64_t value
    PyObject_GetBuffer(wide, &source, PyBUF_C_CONTIGUOUS)
    PyObject_GetBuffer(narrow, &target, PyBUF_C_CONTIGUOUS)
    for index in range(source.len // 8):
        memcpy(&value, <char*>source.buf + 8 * index, 8)  # it may be unaligned
        if not -1 <= value < experts:
            bad = index
            break
        (<int32_t*>target.buf)[index] = value
    PyBuffer_Release(&source)
    PyBuffer_Release(&target)
    return bad
