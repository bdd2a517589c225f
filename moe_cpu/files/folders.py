"""Finds the one model in a folder, by the headers of its files."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moe_cpu.errors import ModelError
from moe_cpu.files.header import read_header
from moe_cpu.files.purposes import Companion, companion_kind, has_experts
from moe_cpu.files.shards import open_shards, sibling
from moe_cpu.files.signatures import join_pieces

# The folder itself, a repository's folder for each type, and the same in Hugging Face's cache.
_PLACES = ("*", "*/*", "snapshots/*/*", "snapshots/*/*/*")
_DOWNLOADS = ".cache/huggingface/download/**/*.incomplete"


class _Found(NamedTuple):
    path: Path
    has_experts: bool = False
    companion: Companion | None = None
    error: ModelError | None = None


def _files(folder: Path, pattern: str) -> list[Path]:
    return [
        path
        for path in sorted(folder.glob(pattern))
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not os.path.isdir(path)
    ]


def _starts_as_gguf(path: Path) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _inspect(paths: list[Path]) -> Iterator[_Found]:
    """One for each set of shards, and for each set of links to one file."""
    for path in {os.path.realpath(sibling(path, 1)): path for path in paths[::-1]}.values():
        try:
            read_header(path)
        except ModelError as error:
            yield _Found(path, error=error)
            continue
        try:
            headers = open_shards(path, unfinished=True).headers
        except ModelError:  # of a set with faults, which opening it will report
            yield _Found(path, has_experts=True)
        else:
            yield _Found(path, has_experts(headers), companion_kind(headers))


def _the_only(folder: Path, models: list[_Found]) -> Path:
    if len(models) > 1:
        names = ", ".join(sorted(str(model.path.relative_to(folder)) for model in models))
        raise ModelError(folder, f"the folder holds several models: {names}", "Name one of them")
    return models[0].path


def _choose(folder: Path, places: list[list[Path]], others: list[_Found]) -> Path | None:
    """The nearest model with experts, or else the nearest dense one. Adds the rest to `others`."""
    dense: list[_Found] = []
    for paths in places:
        found = list(_inspect(paths))
        models = [file for file in found if not file.companion and not file.error]
        if mixtures := [model for model in models if model.has_experts]:
            return _the_only(folder, mixtures)
        dense = dense or models
        others += [file for file in found if file not in models]
    for file in others:
        if file.error:  # which may be the model that is meant
            raise file.error
    return _the_only(folder, dense) if dense else None


def _no_model(folder: Path, files: list[Path], companions: list[_Found]) -> ModelError:
    if companions:
        listed = "; ".join(
            f"{path.relative_to(folder)} is {companion.what}"
            for path, _, companion, _ in companions
            if companion
        )
        remedy = "Download the model itself into it, or name a file"
        return ModelError(folder, f"the folder holds no model: {listed}", remedy)
    for path in files:
        if path.suffix == ".safetensors":
            command = f"moe-cpu pack {shlex.quote(str(path.parent))} -o experts.gguf"
            cause = "this is a Hugging Face checkpoint in safetensors, with no GGUF file"
            return ModelError(folder, cause, f"Make a GGUF of its experts with `{command}`")
    if any(path.name == "config.json" for path in files):
        cause = "this is a Hugging Face checkpoint with no GGUF file and no safetensors"
        remedy = "Download a GGUF of the model, or its safetensors for `moe-cpu pack`"
        return ModelError(folder, cause, remedy)
    return ModelError(folder, "the folder holds no GGUF file", "Check the path")


def only_model_in(folder: Path) -> Path:
    """A file of the model. Adapters, projectors, drafts and the like are passed over."""
    places = [_files(folder, pattern) for pattern in _PLACES]
    files = [path for paths in places for path in paths]
    others: list[_Found] = []
    named = [[path for path in paths if path.suffix.lower() == ".gguf"] for paths in places]
    if model := _choose(folder, named, others):
        return model
    for path in files:
        if error := join_pieces(path):
            raise error
    # Unfinished downloads, and the blobs of a cache, have other endings.
    unnamed = [path for path in files if path.suffix.lower() != ".gguf"]
    unnamed = list(filter(_starts_as_gguf, [*unnamed, *folder.glob(_DOWNLOADS)]))
    if model := _choose(folder, [unnamed], others):
        return model
    raise _no_model(folder, files, others)
