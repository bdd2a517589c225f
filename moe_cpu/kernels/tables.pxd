from moe_cpu.kernels.interface cimport Format, Kernels


cdef const Kernels* kernel_table(str isa) except NULL
cdef int find_format(const Kernels* kernels, str name, Format* found) except -1
