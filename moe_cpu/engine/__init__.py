"""The expert pool: persistent threads that run windows of tokens without the GIL."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from moe_cpu.engine import openmp, settings
from moe_cpu.engine._native import PATH_NAMES, STAGE_NAMES, Engine, Plan, Window
from moe_cpu.engine.cores import default_threads
from moe_cpu.engine.threads import CLOSED, Threads
from moe_cpu.kernels import load_kernels, prefers_one_stream

T = TypeVar("T")

_pools: weakref.WeakSet[ExpertPool] = weakref.WeakSet()
_default: ExpertPool | None = None
_starting = threading.RLock()


class ExpertPool:
    """Threads, scratch memory and a choice of kernels. No setting changes a result's bits.

    A keyword left at None comes from its MOE_CPU_* variable, or else from the default. Any number
    of threads may call at once; their windows take turns.
    """

    def __init__(
        self,
        threads: int | None = None,
        isa: str | None = None,
        nt_guard: int | None = None,
        spin_us: int | None = None,
        linear_prefetch: bool | None = None,
    ) -> None:
        self._size = settings.integer(
            "threads", threads, default_threads(), 1, settings.MAX_THREADS
        )
        self._isa = settings.isa(isa)
        self._nt_guard = settings.integer("nt_guard", nt_guard, 2, 0, settings.MAX_NT_GUARD)
        self._spin_us = settings.integer("spin_us", spin_us, 500, 0, settings.MAX_SPIN_US)
        self._linear_prefetch = bool(
            settings.integer("linear_prefetch", linear_prefetch, prefers_one_stream(), 0, 1)
        )
        self._profile = settings.integer("profile", None, 0, 0, 1)
        self._kernels = load_kernels(self._isa)
        self._closed = False
        self._threads = self._start()
        _pools.add(self)

    @property
    def threads(self) -> int:
        return self._size

    @property
    def isa(self) -> str:
        return self._isa

    @property
    def nt_guard(self) -> int:
        return self._nt_guard

    @property
    def spin_us(self) -> int:
        return self._spin_us

    @property
    def linear_prefetch(self) -> bool:
        return self._linear_prefetch

    @property
    def closed(self) -> bool:
        return self._closed

    def stats(self, reset: bool = False) -> dict[str, Any]:
        """Totals since the pool was made, or since the last call with `reset`."""
        return _stats(self._current().engine, self._isa, self._size, reset)

    def close(self) -> None:
        """Finishes the submitted work and ends the threads. Later calls raise ValueError."""
        self._closed = True
        self._current().close()

    def __enter__(self) -> ExpertPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"ExpertPool(threads={self.threads}, isa={self.isa!r}, nt_guard={self.nt_guard}, "
            f"spin_us={self.spin_us}, linear_prefetch={self.linear_prefetch})"
        )

    def _new_plan(self) -> Plan:
        return Plan(self._kernels)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(CLOSED)

    def _run(self, window: Window) -> None:
        borrows = self._size > 1 and self._spin_us
        self._current().engine.run(window, openmp.parallel_entry(self._size) if borrows else 0)

    def _submit(self, windows: list[Window], result: Callable[[], T]) -> Future[T]:
        return self._current().submit(windows, result)

    def _start(self) -> Threads:
        threads = Threads(self._size, self._nt_guard, self._spin_us, self._linear_prefetch)
        self._forked = False
        self._finalizer = weakref.finalize(self, threads.engine.close)
        self._finalizer.atexit = False
        if self._profile:
            atexit.register(_print_stats, threads.engine, self._isa, self._size, os.getpid())
        return threads

    def _current(self) -> Threads:
        if self._forked:
            with _starting:
                if self._forked:
                    self._threads = self._start()
        return self._threads

    def _forget_threads(self) -> None:
        """In a forked child, which has none of the threads and may hold any of their locks."""
        self._finalizer.detach()
        self._forked = True
        self._threads.fail_pending()


def default_pool() -> ExpertPool:
    """The process-wide pool, made on first use."""
    global _default
    with _starting:
        if _default is None or _default.closed:
            _default = ExpertPool()
        return _default


def _stats(engine: Engine, isa: str, threads: int, reset: bool = False) -> dict[str, Any]:
    counts = engine.counts(reset)
    return {
        "isa": isa,
        "threads": threads,
        "windows": counts["windows"],
        "tokens": counts["tokens"],
        "bytes_read": counts["bytes_read"],
        "seconds": {s: ns / 1e9 for s, ns in zip(STAGE_NAMES, counts["nanoseconds"], strict=True)},
        "rows": dict(zip(PATH_NAMES, counts["rows"], strict=True)),
        "tokens_per_expert": counts["expert_tokens"],
    }


def _print_stats(engine: Engine, isa: str, threads: int, process: int) -> None:
    if os.getpid() == process:
        for name, value in _stats(engine, isa, threads).items():
            print(f"moe_cpu {name}: {value}", file=sys.stderr)


def _after_fork() -> None:
    global _starting
    _starting = threading.RLock()
    for pool in list(_pools):
        pool._forget_threads()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
