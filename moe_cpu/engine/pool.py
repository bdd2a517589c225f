"""The expert pool: persistent threads that run windows of tokens without the GIL."""

import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

from numpy.typing import NDArray

from moe_cpu.engine.builder import PlanBuilder
from moe_cpu.engine.futures import Dispatcher
from moe_cpu.engine.scheduler import CLOSED, PATH_KEYS, STEP_KEYS, QueuedJob, Scheduler
from moe_cpu.engine.settings import Settings
from moe_cpu.threads import openmp

type Arguments = list[NDArray[Any]]

_pools: weakref.WeakSet[ExpertPool] = weakref.WeakSet()
_default: ExpertPool | None = None
_starting = threading.RLock()


class ExpertPool:
    """Threads, scratch memory and a choice of kernels. No setting changes a result's bits.

    A keyword left at None comes from its MOE_CPU_* variable, or else from the default. Any number
    of threads may call at once; the pool runs one window at a time.
    """

    def __init__(
        self,
        threads: int | None = None,
        isa: str | None = None,
        nt_guard: int | None = None,
        spin_us: int | None = None,
        linear_prefetch: bool | None = None,
        borrow_threads: bool | None = None,
    ) -> None:
        self._settings = Settings.read(
            threads, isa, nt_guard, spin_us, linear_prefetch, borrow_threads
        )
        self._closed = False
        self._dispatcher: Dispatcher | None = self._start()
        _pools.add(self)

    @property
    def threads(self) -> int:
        return self._settings.threads

    @property
    def isa(self) -> str:
        return self._settings.isa

    @property
    def nt_guard(self) -> int:
        return self._settings.nt_guard

    @property
    def spin_us(self) -> int:
        return self._settings.spin_us

    @property
    def linear_prefetch(self) -> bool:
        return self._settings.linear_prefetch

    @property
    def borrow_threads(self) -> bool:
        return self._settings.borrow_threads

    @property
    def closed(self) -> bool:
        return self._closed

    def stats(self, reset: bool = False) -> dict[str, Any]:
        """Totals since the pool was made, or since the last call with `reset`."""
        return _stats(self._current().scheduler, self._settings, reset)

    def latest_ranges(self) -> dict[str, tuple[int, int]]:
        """By step: the units of work that it last shared out, and the least that a thread took."""
        counts = self._current().scheduler.stats()
        ranges = zip(counts["units"], counts["least_claim"], strict=True)
        return dict(zip(STEP_KEYS, ranges, strict=False))

    def run(self, plan: PlanBuilder, tokens: int, top_k: int, arguments: Arguments) -> None:
        """Runs one window. This and `submit` are for the layers, which check the arguments."""
        if self._closed:
            raise ValueError(CLOSED)
        dispatcher = self._dispatcher or self._current()
        dispatcher.scheduler.run(plan, tokens, top_k, arguments, dispatcher.openmp())

    def submit[T](self, job: QueuedJob, input_bytes: int, result: Callable[[], T]) -> Future[T]:
        if self._closed:
            raise ValueError(CLOSED)
        return (self._dispatcher or self._current()).submit(job, input_bytes, result)

    def close(self) -> None:
        """Finishes the submitted work and ends the threads. Later calls raise ValueError."""
        self._closed = True
        self._current().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., ExpertPool], tuple[Any, ...]]:
        return (default_pool, ()) if self is _default else (ExpertPool, self._settings[:-1])

    def __repr__(self) -> str:
        return (
            f"ExpertPool(threads={self.threads}, isa={self.isa!r}, nt_guard={self.nt_guard}, "
            f"spin_us={self.spin_us}, linear_prefetch={self.linear_prefetch})"
        )

    def _start(self) -> Dispatcher:
        settings = self._settings
        scheduler = Scheduler(
            settings.isa,
            settings.threads,
            settings.nt_guard,
            settings.spin_us,
            settings.linear_prefetch,
        )
        borrowed = settings.threads if settings.borrow_threads else 1
        dispatcher = Dispatcher(
            scheduler, settings.threads, functools.partial(openmp.parallel_entry, borrowed)
        )
        self._finalizer = weakref.finalize(self, scheduler.close)
        self._finalizer.atexit = False
        if settings.profile:
            atexit.register(_print_stats, scheduler, settings, os.getpid())
        return dispatcher

    def _current(self) -> Dispatcher:
        with _starting:
            self._dispatcher = self._dispatcher or self._start()
            return self._dispatcher

    def _forget_threads(self) -> None:
        """In a forked child, which has none of the threads and may hold any of their locks."""
        self._finalizer.detach()
        self._dispatcher = None


def default_pool() -> ExpertPool:
    """The process-wide pool, made on first use."""
    global _default
    if _default is not None and not _default.closed:
        return _default
    with _starting:
        if _default is None or _default.closed:
            _default = ExpertPool()
        return _default


def _stats(scheduler: Scheduler, settings: Settings, reset: bool = False) -> dict[str, Any]:
    counts = scheduler.stats(reset)
    return {
        "isa": settings.isa,
        "threads": settings.threads,
        "windows": counts["windows"],
        "tokens": counts["tokens"],
        "bytes_read": counts["bytes_read"],
        "seconds": {s: ns / 1e9 for s, ns in zip(STEP_KEYS, counts["nanoseconds"], strict=False)},
        "rows": dict(zip(PATH_KEYS, counts["rows"], strict=True)),
        "tokens_per_expert": counts["expert_tokens"],
        "layers": counts["layers"],
    }


def _print_stats(scheduler: Scheduler, settings: Settings, process: int) -> None:
    if os.getpid() == process:
        for name, value in _stats(scheduler, settings).items():
            print(f"moe_cpu {name}: {value}", file=sys.stderr)


def _after_fork() -> None:
    global _starting
    _starting = threading.RLock()
    for pool in list(_pools):
        pool._forget_threads()
    while Dispatcher.running:
        Dispatcher.running.pop().abandon()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
