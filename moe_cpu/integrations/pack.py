"""The MoE tensors of a Hugging Face checkpoint as a GGUF, streamed in bounded memory."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from moe_cpu.files.writer import TensorStream, check_target, write_gguf
from moe_cpu.integrations.checkpoints import Checkpoint, Weight
from moe_cpu.weights.formats import FORMATS
from moe_cpu.weights.quantizers import check_type, quantize
from moe_cpu.weights.tensor import Tensor


@dataclass
class PackReport:
    architecture: str
    weights: int = 0
    squared_error: float = 0
    squared_weights: float = 0

    @property
    def relative_error(self) -> float:
        """Of the quantised weights together: the norm of their error over their norm."""
        return math.sqrt(self.squared_error / self.squared_weights) if self.squared_error else 0.0


def pack(
    checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str],
    type: str = "Q8_0",
    *,
    overwrite: bool = False,
    progress: bool = False,
) -> PackReport:
    """Experts and shared experts get `type`. Routers and biases stay float32."""
    check_type(type)
    check_target(output, overwrite)
    source = Checkpoint(os.fspath(checkpoint))
    weights = source.weights()
    metadata = source.metadata(weights)
    report = PackReport(source.architecture)
    types = {
        name: type
        if name.endswith("exps.weight") or (name.endswith("shexp.weight") and "_inp" not in name)
        else "F32"
        for name in weights
    }
    for name, weight in weights.items():
        if weight.shape[-1] % FORMATS[types[name]].block_weights:
            raise ValueError(
                f"{name} is {weight.shape[-1]} wide, which is not a multiple of {type}'s "
                f"{FORMATS[type].block_weights}; choose a type with smaller blocks"
            )
    total = sum(math.prod(weight.shape) for weight in weights.values())

    with tqdm(total=total, unit=" weights", unit_scale=True, disable=not progress) as bar:

        def parts(weight: Weight, type_name: str) -> Iterator[Tensor]:
            for read in weight.parts:
                values = read()
                tensor = quantize(values, type_name)
                if type_name == type:
                    report.weights += values.size
                    report.squared_error += float(np.square(tensor.dequantize() - values).sum())
                    report.squared_weights += float(np.square(values).sum())
                bar.update(values.size)
                yield tensor

        streams = {
            n: TensorStream(types[n], w.shape, parts(w, types[n])) for n, w in weights.items()
        }
        write_gguf(output, source.architecture, metadata, streams, overwrite=overwrite)
    return report
