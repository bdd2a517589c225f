"""A router: how a token's logits become expert ids and weights."""

import functools
import math
import numbers
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_cpu.arrays import float_constants, real_array, to_ids
from moe_cpu.engine.builder import GATINGS
from moe_cpu.errors import ModelError
from moe_cpu.layers.frozen import Frozen
from moe_cpu.layers.norm import RmsNorm, check_norm
from moe_cpu.layers.projection import Projection, as_projection

__all__ = ["GATINGS", "Router"]
MAX_TOKEN_ID = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Router(Frozen):
    """Chooses the `top_k` best scores, or logits, and the lowest id among equals.

    `logits` may be given as a bare tensor. `selection_bias` and the groups decide only who is
    chosen, never a weight. `separate_input` says what the router reads, where that is not x.
    `token_table` has each token id's experts, which the scores then only weigh. A token of id -1 is
    not text: it is routed by its scores, with any `media_bias` in place of the selection bias.
    """

    logits: Projection
    top_k: int
    gating: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    selection_bias: ArrayLike | None = None
    selects_on_logits: bool = False
    groups: int = 1
    groups_used: int = 1
    least_sum: float = 2.0**-14
    separate_input: str = ""
    input_norm: RmsNorm | None = None
    token_table: ArrayLike | None = None
    media_bias: ArrayLike | None = None

    def __post_init__(self) -> None:
        self._set(logits=as_projection(self.logits, "logits"))
        weight = self.logits.weight
        if len(weight.shape) != 2:
            raise ValueError(f"{weight.name} must be (experts, hidden), not {weight.shape}")
        if self.gating not in GATINGS:
            raise ValueError(f"gating {self.gating!r} is not one of {', '.join(GATINGS)}")
        for name in ("top_k", "groups", "groups_used"):
            count = getattr(self, name)
            if not isinstance(count, numbers.Integral) or isinstance(count, bool) or count < 0:
                raise ValueError(f"{name} must be a count, not {count!r}")
        if not math.isfinite(self.scale):
            raise ValueError(f"a router's scale must be finite, not {self.scale}")
        if not 0 <= self.least_sum < math.inf:
            raise ValueError(f"least_sum must be finite and not negative, not {self.least_sum}")
        for name in ("selection_bias", "media_bias"):
            if (bias := getattr(self, name)) is not None:
                words = name.replace("_", " ")
                self._set(**{name: float_constants(bias, weight.shape[:1], f"the {words}")})
        check_norm(self.input_norm, weight.shape[1], "input_norm")
        self._check_groups(weight.shape[0])
        if self.token_table is not None:
            self._set(token_table=self._checked_table(self.token_table, weight.shape[0]))

    @functools.cached_property
    def needs(self) -> frozendict[str, str]:
        """The keywords that a call must bring, and what each holds."""
        needed = {"router_input": self.separate_input} if self.separate_input else {}
        if self.token_table is not None:
            needed["token_ids"] = "each token's id in the vocabulary"
        return frozendict(needed)

    @property
    def vocabulary(self) -> int:
        """The number of token ids that the router takes."""
        return MAX_TOKEN_ID if self.token_table is None else np.shape(self.token_table)[0]

    def refuse_without(self, keyword: str) -> None:
        """Raises if a call must bring this keyword."""
        if keyword in self.needs:
            weight = self.logits.weight
            raise ModelError(
                weight.watch.path if weight.watch else weight.name,
                f"this layer needs {keyword}, as its router reads {self.needs[keyword]}",
                f"Pass {keyword}=..., or give your own ids and weights",
            )

    def checked_token_ids(self, token_ids: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.int32]:
        """A copy of a caller's ids, for tokens of this shape."""
        given = real_array(token_ids, "token_ids")
        if given.shape != shape:
            raise ValueError(f"token_ids must have shape {shape}, not {given.shape}")
        try:
            return to_ids(given, self.vocabulary)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"token_ids must be whole numbers from 0 to {self.vocabulary - 1}, "
                "or -1 for an embedding that is not text"
            ) from None

    def _checked_table(self, values: ArrayLike, experts: int) -> NDArray[np.int32]:
        given = real_array(values, "token_table")
        if given.shape[1:] != (self.top_k,) or not given.size:
            raise ValueError(f"token_table must be (vocabulary, {self.top_k}), not {given.shape}")
        if not ((given >= 0) & (given < experts)).all():
            raise ValueError(f"token_table must hold expert ids from 0 to {experts - 1}")
        table = to_ids(given, experts)
        table.flags.writeable = False
        return table

    def _check_groups(self, experts: int) -> None:
        eligible = experts
        if self.groups > 1:
            if experts % self.groups or experts < 2 * self.groups or self.groups_used > self.groups:
                raise ValueError(
                    f"{experts} experts cannot form {self.groups} equal groups of two or more, "
                    f"{self.groups_used} of them used"
                )
            eligible = experts // self.groups * self.groups_used
        if not 1 <= self.top_k <= eligible:
            raise ValueError(f"a token cannot use {self.top_k} of {eligible} eligible experts")
