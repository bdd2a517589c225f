"""What the commands share."""

import argparse
import contextlib
import importlib.util
import math
from collections.abc import Iterator, Sequence
from typing import Any

from moe_cpu import synthetic
from moe_cpu.engine import ExpertPool
from moe_cpu.models.model import Model, load

type Report = dict[str, Any]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_architecture(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--architecture",
        metavar="NAME",
        help="compute the model's MoE blocks as those of this known architecture",
    )


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ImportError(f"this needs {module}: install moe-cpu with its `{extra}` extra")


@contextlib.contextmanager
def moe_model(
    path: str | None,
    pool: ExpertPool,
    shape: synthetic.Shape = synthetic.DEMO_SHAPE,
    layers: int = 4,
    architecture: str | None = None,
) -> Iterator[Model]:
    """The model at `path`, or else a synthetic Q2_0 one that lasts as long as the block."""
    if path is None and architecture is not None:
        raise ValueError("--architecture needs a model")
    with (
        synthetic.demo_model("Q2_0", shape, layers, pool)
        if path is None
        else load(path, pool=pool, architecture=architecture) as model
    ):
        model.require_layers()
        yield model


def chosen_layers(model: Model, index: int | None) -> list[int]:
    if index is not None and index not in model.layers:
        raise ValueError(
            f"block {index} is not one of the MoE layers, {ranges(list(model.layers))}"
        )
    return list(model.layers) if index is None else [index]


def layer_shape(model: Model, index: int) -> synthetic.Shape:
    """With a plausible top k for layers whose routing cannot be run here."""
    layer = model.layers[index]
    experts = layer.experts
    declared = model.metadata.get(f"{model.architecture}.expert_used_count")
    guess = min(declared if isinstance(declared, int) and declared > 0 else 2, experts.count)
    top_k = layer.router.top_k if layer.router else guess
    return synthetic.Shape(experts.hidden, experts.width, experts.count, top_k)


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None


def figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.2f} MB"


def ranges(numbers: Sequence[int]) -> str:
    """Such as "0-3, 7"."""
    present = set(numbers)
    starts = [number for number in numbers if number - 1 not in present]
    ends = [number for number in numbers if number + 1 not in present]
    return ", ".join(f"{a}-{b}" if a < b else f"{a}" for a, b in zip(starts, ends, strict=True))


def table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(
            str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
