"""Runs Python code in the default floating-point mode, whatever mode the caller has set."""


def in_default_mode(function, *arguments):
    cdef fenv_t callers
    enter_default_mode(&callers)
    try:
        return function(*arguments)
    finally:
        fesetenv(&callers)
