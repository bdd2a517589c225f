"""Expert parallelism on torch.distributed: each rank reads only its own experts."""

import copy
import zlib
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from moe_cpu.arrays import Floats, to_floats, token_array
from moe_cpu.integrations.parts import refuse_unknown_parts
from moe_cpu.layers.experts import Experts, routing_tables
from moe_cpu.layers.layer import MoeLayer

# The ranks' results are added, which is right for these parts. Every rank routes for itself.
_ADDITIVE_PARTS = ("MoeLayer.router", "MoeLayer.latent", "MoeLayer.scale", "Experts.output_norm")


def _refuse_parts_that_do_not_add(layer: MoeLayer | Experts) -> None:
    refuse_unknown_parts(layer, "expert parallelism", _ADDITIVE_PARTS)
    latent = layer.latent if isinstance(layer, MoeLayer) else None
    if latent and (latent.output_norm or latent.up.bias is not None):
        part = "output_norm" if latent.output_norm else "up.bias"
        raise NotImplementedError(
            f"expert parallelism is not implemented for Latent.{part}; wrap layer.experts instead"
        )


class ExpertParallel:
    """Every rank makes the same calls with the same inputs, and gets the whole result.

    `layer(x)` and `layer(x, ids, weights)` compute what the wrapped layer or experts do. Rank r
    owns the r-th range of the experts, and the last rank also runs the shared expert. A rank that
    has died, or does not answer within `timeout` seconds, makes the others raise RuntimeError.
    """

    def __init__(
        self,
        layer: MoeLayer | Experts,
        group: dist.ProcessGroup | None = None,
        timeout: float = 300,
    ) -> None:
        if not dist.is_initialized():
            raise RuntimeError('call torch.distributed.init_process_group("gloo") first')
        _refuse_parts_that_do_not_add(layer)
        self._layer = layer
        self._experts = layer.experts if isinstance(layer, MoeLayer) else layer
        self._group = group or dist.group.WORLD
        self._timeout = timedelta(seconds=timeout)
        rank, size, count = dist.get_rank(group), dist.get_world_size(group), self._experts.count
        self.owned = range(rank * count // size, (rank + 1) * count // size)
        self._share = layer
        if isinstance(layer, MoeLayer) and rank < size - 1:
            self._share = copy.replace(layer, shared=None, shared_gate=None)

    def __call__(
        self,
        x: ArrayLike,
        ids: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        *,
        router_input: ArrayLike | None = None,
        token_ids: ArrayLike | None = None,
    ) -> Floats:
        tokens = to_floats(token_array(x, self._layer.hidden), False)
        if ids is None or weights is None:
            if not isinstance(self._layer, MoeLayer) or ids is not None or weights is not None:
                raise TypeError("routed experts need both ids and weights")
            ids, weights = self._layer.route(tokens, router_input=router_input, token_ids=token_ids)
        ids, weights = routing_tables(tokens.shape[:-1], ids, weights, self._experts.count)
        rows = tokens.reshape(-1, tokens.shape[-1])

        # gloo aborts the process if sizes differ, and other differences would give nonsense.
        digest = zlib.crc32(weights.data, zlib.crc32(ids.data, zlib.crc32(rows[:, :8].copy().data)))
        call = torch.tensor([rows.size, digest, -rows.size, -digest], device="cpu")
        agreement = self._reduce(call, dist.ReduceOp.MAX)
        mine = (ids >= self.owned.start) & (ids < self.owned.stop)
        y = self._share(tokens, np.where(mine, ids, -1), weights).reshape(rows.shape)
        self._wait(agreement)
        if not torch.equal(call[:2], -call[2:]):
            raise ValueError("the ranks were called with different inputs or different layers")
        self._wait(self._reduce(torch.from_numpy(y), dist.ReduceOp.SUM))
        return y.reshape(tokens.shape)

    def _reduce(self, tensor: torch.Tensor, operation: Any) -> Any:
        options: Any = dist.AllreduceOptions()
        options.reduceOp, options.timeout = operation, self._timeout
        group: Any = self._group
        return group.allreduce([tensor], options)

    def _wait(self, work: Any) -> None:
        try:
            work.wait()
        except RuntimeError as error:
            raise RuntimeError(f"another rank has died or stopped answering: {error}") from error
