from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Source = tuple[NDArray[np.uint8], str, int, _Floats | None, _Floats | None]

ACTIVATION_KINDS: dict[str, int]
NO_SCRATCH: str
PATH_NAMES: tuple[str, ...]
STAGE_NAMES: tuple[str, ...]

def claim_size(unclaimed: int, least: int, threads: int) -> int: ...
def share_count(units: int, least_claim: int, threads: int) -> int: ...
def first_bad_id(ids: NDArray[np.int64], experts: int) -> int: ...

class Plan:
    def __init__(self, kernels: object) -> None: ...
    def set_projection(self, source: _Source) -> None: ...
    def set_shared_gate(self, source: _Source) -> None: ...
    def set_experts(
        self,
        shared: bool,
        gate: _Source | None,
        up: _Source,
        down: _Source,
        activation: tuple[int, float, float],
        weights_input: bool,
    ) -> None: ...
    def set_selection(
        self,
        top_k: int,
        gating: int,
        on_logits: bool,
        bias: _Floats | None,
        groups: int,
        groups_used: int,
        normalize: bool,
        least_sum: float,
        scale: float,
    ) -> None: ...
    def dequantize(self, out: _Floats) -> None: ...

class Window:
    def __init__(
        self,
        plan: Plan,
        x: _Floats,
        out: _Floats | None,
        ids: NDArray[np.int64] | None,
        weights: _Floats | None,
    ) -> None: ...
    def wait(self) -> bool: ...

class Engine:
    def __init__(self, threads: int, guard: int, spin_us: int, linear: bool) -> None: ...
    def work(self, seat: int) -> None: ...
    def run(self, window: Window, openmp: int) -> None: ...
    def read_experts(self, plan: Plan, experts: NDArray[np.int64]) -> int: ...
    def enqueue(self, windows: list[Window]) -> bool: ...
    def run_queue(self) -> None: ...
    def close(self) -> None: ...
    def counts(self, reset: bool = False) -> dict[str, Any]: ...
