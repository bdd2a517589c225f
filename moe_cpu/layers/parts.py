"""What some layers put around their routed experts."""

import math
from dataclasses import dataclass

from moe_cpu.layers.experts import Experts
from moe_cpu.layers.frozen import Frozen
from moe_cpu.layers.norm import RmsNorm, check_norm
from moe_cpu.layers.projection import Projection, as_projection


@dataclass(frozen=True, eq=False)
class Latent(Frozen):
    """The routed experts read `input_norm(down(x))`, and their sum y becomes `up(output_norm(y))`.

    `down` is (latent, hidden) and `up` is (hidden, latent). Either may be given as a bare tensor.
    """

    down: Projection
    up: Projection
    input_norm: RmsNorm | None = None
    output_norm: RmsNorm | None = None

    def __post_init__(self) -> None:
        self._set(down=as_projection(self.down, "down"), up=as_projection(self.up, "up"))
        down, up = self.down.weight, self.up.weight
        if len(down.shape) != 2 or up.shape != down.shape[::-1]:
            raise ValueError(
                "a latent's down must be (latent, hidden) and its up (hidden, latent), "
                f"not {down.name} {down.shape} and {up.name} {up.shape}"
            )
        check_norm(self.input_norm, down.shape[0], "input_norm")
        check_norm(self.output_norm, down.shape[0], "output_norm")


@dataclass(frozen=True, eq=False)
class GroupedExperts(Frozen):
    """A second pass, with one expert for each group of adjacent routed experts.

    It reads the routed experts' sum, and `scale` times its result is added to that sum. Each slot
    goes to the group of its expert, with the weight that the router gives to the group's number.
    """

    experts: Experts
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.experts, Experts):
            raise TypeError(f"experts must be an Experts, not {type(self.experts).__name__}")
        if not math.isfinite(self.scale):
            raise ValueError(f"the scale of grouped experts must be finite, not {self.scale}")
