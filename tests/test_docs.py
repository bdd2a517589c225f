"""The documents stay in step with the code."""

import re

import numpy as np

import moe_cpu
from moe_cpu.engine.builder import ACTIVATION_KINDS
from moe_cpu.models.spellings import ALIASES
from moe_cpu.weights.formats import FORMATS
from moe_cpu.weights.quantizers import QUANTIZERS
from tests.support import ROOT, block, keys, script, tokens, write


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def table(name, heading):
    """The cells of a section's rows that start with a name in code type, by that name."""
    section = read(name).partition(f"# {heading}\n")[2].partition("\n#")[0]
    rows = re.findall(r"^\| `([\w-]+)` \|(.*)\|$", section, re.M)
    return {first: [cell.strip() for cell in rest.split("|")] for first, rest in rows}


def test_models_md_lists_the_architectures():
    listed = {name: row[1] != "whole" for name, row in table("models.md", "Architectures").items()}
    assert listed == {name: bool(row.experts_only) for name, row in moe_cpu.ARCHITECTURES.items()}
    assert set(re.findall(r"\| Architecture `(\w+)`", read("models.md"))) == set(ALIASES)


def test_models_md_lists_the_formats():
    assert table("models.md", "Formats") == {
        name: [
            str(type_id),
            str(weights),
            f"{8 * size / weights:.3g}",
            "yes" if name in QUANTIZERS else "no",
        ]
        for name, type_id, weights, size, _ in map(FORMATS.get, moe_cpu.supported_types())
    }


def test_the_api_page_has_every_public_name_and_activation():
    assert [name for name in moe_cpu.__all__ if name not in read("docs/api.md")] == []
    assert set(table("docs/api.md", "Activations")) == set(ACTIVATION_KINDS)


def test_the_recipe_for_pruning_runs(tmp_path):
    path, pruned = (
        write(tmp_path / "model.gguf", keys(), block(0) | block(1)),
        tmp_path / "less.gguf",
    )
    section = read("docs/api.md").partition("## Copying and pruning a model")[2]
    _, source = re.findall(r"```python\n(.*?)```", section, re.S)[:2]
    source = source.replace('"model.gguf"', repr(str(path))).replace(
        '"pruned.gguf"', repr(str(pruned))
    )
    exec(source, {"moe_cpu": moe_cpu, "np": np, "inputs": {0: tokens(), 1: tokens()}})
    assert [layer.experts.count for layer in moe_cpu.load(pruned).layers.values()] == [4, 4]


def test_the_readmes_python_runs(tmp_path):
    path = write(tmp_path / "model.gguf", keys(), block(3))
    source = re.findall(r"```python\n(.*?)```", read("README.md"), re.S)[-1]
    process = script(source.replace('"model.gguf"', "sys.argv[1]"), path)
    assert process.stdout.startswith("(4, 128)")
