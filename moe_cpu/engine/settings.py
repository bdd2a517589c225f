"""A pool's settings: the keyword, else the environment variable, else the default."""

import numbers
import os

from moe_cpu.kernels import available_isas

MAX_THREADS = 1024
MAX_NT_GUARD = 8
MAX_SPIN_US = 1_000_000


def _lookup(keyword: str, value: object) -> tuple[str, object]:
    """Where a setting comes from and its value, which is None if it is not set."""
    if value is not None:
        return keyword, value
    variable = f"MOE_CPU_{keyword.upper()}"
    return variable, os.environ.get(variable, "").strip() or None


def integer(keyword: str, value: object, default: int, lowest: int, highest: int) -> int:
    source, value = _lookup(keyword, value)
    if value is None:
        return default
    if source != keyword and str(value).isdecimal():
        value = int(str(value))
    if not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
        raise ValueError(f"{source} is {value!r}; use a whole number from {lowest} to {highest}")
    return int(value)


def isa(value: object) -> str:
    source, value = _lookup("isa", value)
    choices = available_isas()
    if value is not None and str(value).lower() not in choices:
        raise ValueError(f"{source} is {value!r}; this CPU runs {', '.join(choices)}")
    return choices[0] if value is None else str(value).lower()
