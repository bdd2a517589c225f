"""The MoE tensors of a Hugging Face checkpoint as a GGUF, streamed in bounded memory."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from moe_cpu.errors import ModelError
from moe_cpu.files.target import check_target
from moe_cpu.files.writer import TensorStream, write_gguf
from moe_cpu.weights.formats import FORMATS
from moe_cpu.weights.quantizers import QUANTIZERS, quantize
from moe_cpu.weights.tensor import Tensor
lazy from moe_cpu.integrations.pack.blueprint import Blueprint
lazy from moe_cpu.integrations.pack.checkpoint import DOWNLOAD_AGAIN, Checkpoint
lazy from moe_cpu.integrations.pack.names import Weight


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


def check_type(type: str) -> None:
    if type in QUANTIZERS:
        return
    choices = ", ".join(QUANTIZERS)
    if any(type == name or type.startswith(f"{name}_") for name in FORMATS):
        raise ValueError(
            f"pack cannot write {type}, though such files run. Make one with llama.cpp's "
            f"convert_hf_to_gguf.py and llama-quantize, or choose one of {choices}"
        )
    raise ValueError(f"there is no type {type!r}; choose one of {choices}")


def _is_quantized(name: str) -> bool:
    return name.endswith(("exps.weight", "shexp.weight")) and "_inp" not in name


def pack(
    checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str],
    type: str = "Q8_0",
    *,
    revision: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> PackReport:
    """Experts and shared experts get `type`. Routers and biases stay float32."""
    check_type(type)
    check_target(output, overwrite)
    source = Checkpoint(checkpoint, revision)
    blueprint = Blueprint(source)
    for name, weight in blueprint.expected.items():
        if _is_quantized(name) and weight.shape[-1] % FORMATS[type].block_weights:
            raise ValueError(
                f"{name} is {weight.shape[-1]} wide, which is not a multiple of {type}'s "
                f"{FORMATS[type].block_weights}; choose a type with smaller blocks"
            )
    weights = blueprint.weights()
    report = PackReport(blueprint.architecture)
    total = sum(math.prod(weight.shape) for weight in weights.values())

    with tqdm(total=total, unit=" weights", unit_scale=True, disable=not progress) as bar:

        def parts(weight: Weight, quantized: bool) -> Iterator[Tensor]:
            for key, read in weight.parts:
                values = read()
                try:
                    tensor = quantize(values, type if quantized else "F32")
                except ValueError as error:
                    remedy = "Choose a wider type" if np.isfinite(values).all() else DOWNLOAD_AGAIN
                    raise ModelError(source.name, f"{key}: {error}", remedy) from None
                if quantized:
                    report.weights += values.size
                    report.squared_error += float(np.square(tensor.dequantize() - values).sum())
                    report.squared_weights += float(np.square(values).sum())
                bar.update(values.size)
                yield tensor

        streams = {
            name: TensorStream(
                type if _is_quantized(name) else "F32",
                weight.shape,
                parts(weight, _is_quantized(name)),
            )
            for name, weight in weights.items()
        }
        write_gguf(
            output,
            blueprint.architecture,
            blueprint.metadata,
            streams,
            overwrite=overwrite,
            inputs=source.files(),
        )
    return report
