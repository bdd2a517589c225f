# The floating-point mode: rounding and flush-to-zero. Results are defined in the default one.
cdef extern from "<fenv.h>" nogil:
    ctypedef struct fenv_t:
        pass
    const fenv_t* FE_DFL_ENV
    int fegetenv(fenv_t*)
    int fesetenv(const fenv_t*)


cdef inline void enter_default_mode(fenv_t* saved) noexcept nogil:
    """`fesetenv(saved)` goes back."""
    fegetenv(saved)
    fesetenv(FE_DFL_ENV)
