"""A pool's settings: the keyword, else the environment variable, else the default."""

import numbers
import os
from typing import NamedTuple, Self

from moe_cpu.kernels import available_isas
from moe_cpu.threads.cores import default_threads
from moe_cpu.threads.team import THREAD_LIMIT
lazy from moe_cpu.engine.calibration import one_stream_is_faster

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


def _isa(value: object) -> str:
    source, value = _lookup("isa", value)
    choices = available_isas()
    if value is not None and str(value).lower() not in choices:
        raise ValueError(f"{source} is {value!r}; this CPU runs {', '.join(choices)}")
    return choices[0] if value is None else str(value).lower()


def switch(keyword: str, value: object, default: bool) -> bool:
    return bool(integer(keyword, value, default, 0, 1))


def _linear_prefetch(value: object) -> bool:
    if _lookup("linear_prefetch", value)[1] is None:
        return one_stream_is_faster()
    return switch("linear_prefetch", value, False)


class Settings(NamedTuple):
    threads: int
    isa: str
    nt_guard: int
    spin_us: int
    linear_prefetch: bool
    borrow_threads: bool
    profile: bool

    @classmethod
    def read(
        cls,
        threads: object = None,
        isa: object = None,
        nt_guard: object = None,
        spin_us: object = None,
        linear_prefetch: object = None,
        borrow_threads: object = None,
    ) -> Self:
        return cls(
            integer("threads", threads, default_threads(), 1, THREAD_LIMIT),
            _isa(isa),
            integer("nt_guard", nt_guard, 2, 0, MAX_NT_GUARD),
            integer("spin_us", spin_us, 500, 0, MAX_SPIN_US),
            _linear_prefetch(linear_prefetch),
            switch("borrow_threads", borrow_threads, True),
            switch("profile", None, False),
        )
