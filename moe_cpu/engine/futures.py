"""Futures of submitted jobs, and the Python threads behind a scheduler.

Nothing that a job needs in order to finish waits for a user's code, so no callback can hang a pool.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, override

from moe_cpu.engine.scheduler import QueuedJob, Scheduler
from moe_cpu.threads.cores import process_cpus

MAX_PENDING_JOBS = 1024
MAX_PENDING_BYTES = 1 << 30  # of inputs; a larger job runs when it is the only one


class JobFuture[T](Future[T]):
    def __init__(self, owner: Dispatcher, job: QueuedJob, result: Callable[[], T]) -> None:
        super().__init__()
        self.owner, self.job, self.make_result = owner, job, result
        self.input_bytes = 0
        self.has_callbacks = False

    @override
    def cancel(self) -> bool:
        if self.done() or not self.owner.scheduler.cancel(self.job):
            return self.cancelled()
        try:
            return super().cancel()
        finally:
            self.set_running_or_notify_cancel()  # for concurrent.futures.wait
            self.owner.pending.pop(self.job, None)

    @override
    def running(self) -> bool:
        return self.job.has_started and not self.done()

    @override
    def result(self, timeout: float | None = None) -> T:
        if timeout is None and self.job in self.owner.pending:
            self.owner.wait_for(self.job)
        return super().result(timeout)

    @override
    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        self.has_callbacks = True
        if self.job not in self.owner.pending and not self.done():
            wait([self])  # a thread that saw no callback is completing it
        super().add_done_callback(fn)

    def complete(self) -> None:
        make_result = vars(self).pop("make_result")  # or a future would keep its pool alive
        try:
            self.job.check()
            result = make_result()
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(result)


class Dispatcher:
    """Starts a scheduler's threads, and hands its finished jobs to their futures."""

    running: set[Dispatcher] = set()  # noqa: RUF012 (shared on purpose)
    is_exiting = False

    def __init__(self, scheduler: Scheduler, threads: int, openmp: Callable[[], int]) -> None:
        self.scheduler, self.openmp = scheduler, openmp
        # The thread that takes a job out of here completes its future.
        self.pending: dict[QueuedJob, JobFuture[Any]] = {}
        self._most_pending_bytes = 0  # exact again whenever `pending` is counted
        self._cpus = process_cpus()
        self._threads: list[threading.Thread] = []
        Dispatcher.running.add(self)
        try:
            self._start(scheduler.run_queue)
            self._start(self._collect)
            for worker in range(1, threads):
                self._start(scheduler.work, worker)
        except BaseException:
            scheduler.close()
            raise

    def submit[T](self, job: QueuedJob, input_bytes: int, result: Callable[[], T]) -> Future[T]:
        """Waits first if too much is pending."""
        future = JobFuture(self, job, result)
        future.input_bytes = input_bytes
        self._most_pending_bytes += input_bytes
        if len(self.pending) >= MAX_PENDING_JOBS or self._most_pending_bytes > MAX_PENDING_BYTES:
            self._make_room(input_bytes)
        self.pending[job] = future
        try:
            self.scheduler.enqueue(job)
        except ValueError:
            del self.pending[job]
            raise
        if Dispatcher.is_exiting:  # nobody will wait for it later
            self.wait_for(job)
        return future

    def wait_for(self, job: QueuedJob) -> None:
        self.scheduler.wait(job, self.openmp(), self._complete)

    def close(self) -> None:
        """Returns once the submitted work is done and the threads have ended."""
        self.scheduler.close()
        for thread in self._threads:
            thread.join()

    def abandon(self) -> None:
        """In a forked child, where nobody will finish the futures or release their locks."""
        while self.pending:
            future = self.pending.popitem()[1]
            Future.__init__(future)
            future.set_exception(RuntimeError("this job stayed in the parent of a fork"))

    def _start(self, target: Callable[..., None], *arguments: int) -> None:
        def run() -> None:
            if sys.platform == "linux":
                os.sched_setaffinity(0, self._cpus)
            target(*arguments)

        thread = threading.Thread(target=run, name="moe_cpu", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _make_room(self, input_bytes: int) -> None:
        futures = list(self.pending.values())
        total = input_bytes + sum(future.input_bytes for future in futures)
        for finished, oldest in enumerate(futures):
            if len(futures) - finished < MAX_PENDING_JOBS // 2 and total <= MAX_PENDING_BYTES:
                break
            self.wait_for(oldest.job)
            total -= oldest.input_bytes
        self._most_pending_bytes = total

    def _collect(self) -> None:
        while job := self.scheduler.next_finished():
            self._complete(job)
        Dispatcher.running.discard(self)

    def _complete(self, job: QueuedJob) -> None:
        future = self.pending.pop(job, None)
        if future is None or job.is_cancelled:
            return
        if not future.has_callbacks:
            future.complete()
            return
        # Callbacks get a thread of their own, since they may wait for anything.
        try:
            threading.Thread(target=future.complete, name="moe_cpu-callback", daemon=True).start()
        except RuntimeError as error:
            future.set_exception(error)
        wait([future])


@atexit.register
def _finish_jobs_and_callbacks() -> None:
    Dispatcher.is_exiting = True
    while True:
        futures = [f for each in list(Dispatcher.running) for f in list(each.pending.values())]
        callbacks = [t for t in threading.enumerate() if t.name == "moe_cpu-callback"]
        if not futures and not callbacks:
            return
        for future in futures:
            future.owner.wait_for(future.job)
        for thread in callbacks:
            thread.join()
