from moe_cpu.engine.interface cimport ExpertSet, Kernels, Matrix, Norm, Plan, Selection


cdef class PlanBuilder:
    cdef Plan plan
    cdef const Kernels* kernels
    cdef list owners  # of what the plan points to, apart from mapped files
    cdef readonly list watches  # of those files
    cdef readonly list weights_in_memory

    cdef const void* keep(self, object values) except? NULL
    cdef const float* keep_floats(self, object values) except? NULL
    cdef Norm norm_of(self, object norm) except *
    cdef Selection selection_of(self, object router) except *
    cdef int bind(self, Matrix* matrix, object projection) except -1
    cdef int bind_set(self, ExpertSet* target, object experts, int ids, int weights) except -1
