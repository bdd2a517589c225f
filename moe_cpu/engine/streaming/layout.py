"""Where a model's routed experts lie, as an ExpertCache takes it."""

from pathlib import Path
from typing import NamedTuple

from moe_cpu.engine.builder import PlanBuilder


class SourceFile(NamedTuple):
    path: Path
    descriptor: int | None = None  # to read experts from. The cache keeps a duplicate
    is_direct: bool = False


class TensorLayout(NamedTuple):
    """One or more experts, back to back."""

    file: int
    offset: int
    expert_bytes: int
    experts: int
    first_expert: int

    @property
    def nbytes(self) -> int:
        return self.experts * self.expert_bytes


class RouterPlan(NamedTuple):
    plan: PlanBuilder  # from x to ids and weights
    hidden: int
    top_k: int
    owner: object  # of the weights that the plan reads


class LayerLayout(NamedTuple):
    block: int
    tensors: list[TensorLayout]
    router: RouterPlan | None = None
