"""Write the MoE tensors of a Hugging Face checkpoint as a GGUF."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from moe_cpu.cli.common import Report, require_extra
from moe_cpu.files.target import check_target
from moe_cpu.integrations.pack import check_type, pack
from moe_cpu.weights.quantizers import QUANTIZERS


def _type(text: str) -> str:
    try:
        check_type(text.upper())
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text.upper()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a name on the hub, or a folder")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument(
        "--type", type=_type, default="Q8_0", help=f"{', '.join(QUANTIZERS)} (default: Q8_0)"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the GGUF file to write")
    parser.add_argument(
        "--overwrite", "--force", action="store_true", help="replace an existing file"
    )


def execute(arguments: argparse.Namespace) -> Report:
    check_target(arguments.output, arguments.overwrite)
    require_extra("transformers", "torch", "transformers")
    packed = pack(
        arguments.checkpoint,
        arguments.output,
        arguments.type,
        revision=arguments.revision,
        overwrite=arguments.overwrite,
        progress=True,
    )
    return {
        "output": str(arguments.output),
        "architecture": packed.architecture,
        "type": arguments.type,
        "weights": packed.weights,
        "bytes": arguments.output.expanduser().stat().st_size,
        "relative_error": packed.relative_error,
    }


def lines(report: Report) -> Iterator[str]:
    yield f"Wrote {report['output']}: {report['architecture']}, {report['bytes'] / 1e6:.1f} MB"
    yield f"{report['weights']:,} weights as {report['type']}"
    yield f"Relative weight error: {report['relative_error']:.4g}"
