"""The orchestrator: cuts a call's tokens into windows, and runs a plan on each."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_cpu.arrays import FLOAT32, Floats, Out, copy_output, direct_output, to_floats
from moe_cpu.arrays.float_mode import in_default_mode
from moe_cpu.engine.builder import PlanBuilder
from moe_cpu.engine.pool import Arguments, ExpertPool
from moe_cpu.engine.scheduler import QueuedJob

_NO_RESULT = np.empty(0, FLOAT32)


def build_plan(pool: ExpertPool, arguments: int, add_steps: Callable[..., None]) -> PlanBuilder:
    """Calls `add_steps(plan, *argument buffers)`, where constants round alike for any caller."""
    plan = PlanBuilder(pool.isa, arguments)
    in_default_mode(add_steps, plan, *range(arguments))
    return plan


class Call:
    """One call of a plan, on at most `window` tokens at a time.

    The plan's arguments are `inputs`, then `tables`, then the result if `add_result` was called.
    All have the tokens in their leading axes. Inputs are the user's arrays, and become float32 a
    window at a time. Tables belong to the call, and are used as they are.
    """

    __slots__ = ("_inputs", "_out", "_plan", "_pool", "_result", "_tables", "_top_k", "_window")

    def __init__(
        self,
        pool: ExpertPool,
        plan: PlanBuilder,
        window: int,
        inputs: Sequence[NDArray[Any]],
        tables: Arguments,
        top_k: int = 0,
    ) -> None:
        self._pool, self._plan, self._window = pool, plan, window
        self._inputs, self._tables, self._top_k = inputs, tables, top_k
        self._out: Floats = _NO_RESULT
        self._result: Floats | None = None  # where it is not computed in `out` itself

    def add_result(self, columns: int, out: Out) -> Call:
        shape = (*self._inputs[0].shape[:-1], columns)
        if out is None:
            self._out = target = np.empty(shape, FLOAT32)
        else:
            direct = direct_output(out, shape, self._inputs, self._plan.weights_in_memory)
            if direct is None:
                direct = self._result = np.empty(shape, FLOAT32)
            self._out, target = out, direct
        self._tables.append(target)
        return self

    def run(self) -> Floats:
        """Python gets control between windows, so Ctrl-C waits for at most one."""
        for tokens, arguments in self._windows(False):
            self._pool.run(self._plan, tokens, self._top_k, arguments)
        return self._out if self._result is None else self._finish()

    def submit(self) -> Future[Floats]:
        job = QueuedJob(self._plan, self._top_k, list(self._windows(True)))
        input_bytes = 4 * self._inputs[0].size * len(self._inputs)
        self._inputs = self._tables = []
        return self._pool.submit(job, input_bytes, self._finish)

    def _windows(self, copy: bool) -> Iterable[tuple[int, Arguments]]:
        first = self._inputs[0]
        tokens = first.size // first.shape[-1]
        if tokens > self._window:
            return self._several_windows(tokens, copy)
        return ((tokens, [to_floats(x, copy) for x in self._inputs] + self._tables),)

    def _several_windows(self, tokens: int, copy: bool) -> Iterator[tuple[int, Arguments]]:
        inputs = [x.reshape(tokens, -1) for x in self._inputs]
        tables = [table.reshape(tokens, -1) for table in self._tables]
        count = math.ceil(tokens / self._window)
        for index in range(count):
            start, end = index * tokens // count, (index + 1) * tokens // count
            floats = [to_floats(x[start:end], copy) for x in inputs]
            yield end - start, floats + [table[start:end] for table in tables]

    def _finish(self) -> Floats:
        if self._result is not None:
            in_default_mode(copy_output, self._result, self._out)
        return self._out
