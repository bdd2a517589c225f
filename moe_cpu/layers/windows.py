"""The orchestrator: checks a call's arrays, cuts its tokens into windows and runs each."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_cpu.engine import ExpertPool
from moe_cpu.engine._native import Plan, Window

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]


def real_array(value: ArrayLike, name: str) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype.kind not in "fiu" and not np.can_cast(array.dtype, np.float32):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def token_array(x: ArrayLike, width: int) -> NDArray[Any]:
    array = real_array(x, "x")
    if array.shape[-1:] != (width,):
        raise ValueError(f"x must have shape (..., {width}), not {array.shape}")
    return array


def _token_rows(array: NDArray[Any] | None, part: slice) -> NDArray[Any] | None:
    return None if array is None or not array.size else array.reshape(-1, array.shape[-1])[part]


class Job:
    """One call: `x` through `plan`, at most `window` tokens at a time.

    `ids` and `weights` are (..., k) and belong to the job. Without `columns` it only routes.
    """

    __slots__ = ("_ids", "_out", "_plan", "_pool", "_target", "_weights", "_window", "_x")

    def __init__(
        self,
        pool: ExpertPool,
        plan: Plan,
        window: int,
        x: NDArray[Any],
        columns: int = 0,
        out: Floats | None = None,
        ids: Ids | None = None,
        weights: Floats | None = None,
    ) -> None:
        pool._check_open()
        self._pool, self._plan, self._window = pool, plan, window
        self._x, self._ids, self._weights = x, ids, weights
        shape = (*x.shape[:-1], columns)
        if out is None:
            self._out = self._target = np.empty(shape, np.float32)
            return
        if not isinstance(out, np.ndarray) or out.dtype != np.float32:
            raise TypeError(f"out must be a float32 array, not {getattr(out, 'dtype', type(out))}")
        if out.shape != shape or not out.flags.writeable:
            raise ValueError(
                f"out must be writeable and of shape {shape}; its shape is {out.shape}"
            )
        direct = out.flags.carray and not np.may_share_memory(out, x)
        self._out, self._target = out, out if direct else np.empty(shape, np.float32)

    def run(self) -> Floats:
        """Python gets control between windows, so Ctrl-C waits for at most one."""
        for window in self._windows(copy=False):
            self._pool._run(window)
        return self._result()

    def submit(self) -> Future[Floats]:
        return self._pool._submit(list(self._windows(copy=True)), self._result)

    def _windows(self, copy: bool) -> Iterable[Window]:
        x = self._x
        if not 0 < x.size <= self._window * x.shape[-1]:
            return self._several_windows(copy)
        x = x.astype(np.float32, "C", copy=copy)
        return (Window(self._plan, x, self._target, self._ids, self._weights),)

    def _several_windows(self, copy: bool) -> Iterator[Window]:
        x = self._x.reshape(-1, self._x.shape[-1])
        count = -(-len(x) // self._window)
        for index in range(count):
            part = slice(index * len(x) // count, (index + 1) * len(x) // count)
            yield Window(
                self._plan,
                x[part].astype(np.float32, "C", copy=copy),
                _token_rows(self._target, part),
                _token_rows(self._ids, part),
                _token_rows(self._weights, part),
            )

    def _result(self) -> Floats:
        if self._target is not self._out:
            self._out[...] = self._target
        return self._out
