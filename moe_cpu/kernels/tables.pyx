"""Finds an ISA's kernels and formats, and dequantises with them."""
from cpython.buffer cimport PyBUF_STRIDES, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport uint8_t
from libc.string cimport memset

from moe_cpu.arrays.float_mode cimport enter_default_mode, fenv_t, fesetenv
from moe_cpu.kernels.interface cimport Product

from moe_cpu.kernels import available_isas, load_kernels


cdef const Kernels* kernel_table(str isa) except NULL:
    return <const Kernels*>PyCapsule_GetPointer(load_kernels(isa), NULL)


cdef int find_format(const Kernels* kernels, str name, Format* found) except -1:
    if not kernels.find_format(name, found):
        raise ValueError(f"no kernel reads {name}")
    return 0


def dequantize(matrices, str type_name, int width, out, size_t column_stride=0):
    """From (matrices, rows, row bytes) to contiguous float32.

    With `column_stride`, one matrix is transposed: its columns start this many floats apart.
    """
    cdef const Kernels* kernels = kernel_table(available_isas()[0])
    cdef Py_buffer source, target
    cdef Format format
    cdef Product product
    cdef fenv_t callers
    cdef Py_ssize_t index
    find_format(kernels, type_name, &format)
    PyObject_GetBuffer(matrices, &source, PyBUF_STRIDES)
    PyObject_GetBuffer(out, &target, PyBUF_WRITABLE)
    memset(&product, 0, sizeof(product))
    product.format, product.width, product.row_count = &format, width, source.shape[1]
    product.row_stride = source.strides[1] if source.shape[1] > 1 else source.shape[2]
    product.out_stride = column_stride or width
    with nogil:
        enter_default_mode(&callers)
        for index in range(source.shape[0]):
            product.rows = <uint8_t*>source.buf + index * source.strides[0]
            product.out = <float*>target.buf + index * product.row_count * width
            kernels.dequantize(&product, column_stride != 0)
        fesetenv(&callers)
    PyBuffer_Release(&source)
    PyBuffer_Release(&target)
