"""The Python threads behind one native engine."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from moe_cpu.engine._native import NO_SCRATCH, Engine, Window

T = TypeVar("T")
CLOSED = "the pool is closed"


class Threads:
    """Workers, a leader for submitted windows, and threads that hand results to futures."""

    def __init__(self, count: int, nt_guard: int, spin_us: int, linear_prefetch: bool) -> None:
        self.engine = Engine(count, nt_guard, spin_us, linear_prefetch)
        self._pending: set[Future[Any]] = set()
        # Several, so that a future's callback may wait for another future.
        self._finishers = ThreadPoolExecutor(4, "moe_cpu-future")
        self._running: list[threading.Thread] = []
        try:
            self._start(self.engine.run_queue)
            for seat in range(1, count):
                self._start(self.engine.work, seat)
        except BaseException:
            self.engine.close()
            raise

    def _start(self, target: Callable[..., None], *arguments: int) -> None:
        thread = threading.Thread(target=target, args=arguments, name="moe_cpu", daemon=True)
        thread.start()
        self._running.append(thread)

    def submit(self, windows: list[Window], result: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def finish() -> None:
            try:
                if not all([window.wait() for window in windows]):  # noqa: C419 (waits for each)
                    raise MemoryError(NO_SCRATCH)
                future.set_result(result())
            except Exception as error:
                future.set_exception(error)
            finally:
                self._pending.discard(future)

        if not self.engine.enqueue(windows):
            raise ValueError(CLOSED)
        self._pending.add(future)
        self._finishers.submit(finish)
        return future

    def fail_pending(self) -> None:
        """In a forked child, where nobody will finish the futures or release their locks."""
        for future in self._pending:
            Future.__init__(future)
            future.set_exception(RuntimeError("this job stayed in the parent of a fork"))

    def close(self) -> None:
        """Returns once the submitted work is done and the threads have ended."""
        self.engine.close()
        for thread in self._running:
            thread.join()
        if not threading.current_thread().name.startswith("moe_cpu-future"):
            self._finishers.shutdown()
