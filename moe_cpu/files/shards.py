"""From a path to the files of one model."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from moe_cpu.errors import ModelError
from moe_cpu.files.header import Header, read_header

MAX_SHARDS = 4096
SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_SAME_DOWNLOAD = "Put all the shards of one download in one folder, under their original names"


class Shards(NamedTuple):
    headers: list[Header]  # the first has the model's metadata
    missing: list[Path]


def missing_shard(missing: list[Path], needed_for: str) -> ModelError:
    others = f" (as are {', '.join(path.name for path in missing[1:9])})" * (len(missing) > 1)
    cause = f"this shard is missing{others}, and it may hold {needed_for}"
    return ModelError(missing[0], cause, "Download it into the same folder")


def _sibling(path: Path, number: int) -> Path:
    match = SHARD_NAME.fullmatch(path.name)
    return path.with_name(f"{match[1]}-{number:05}-of-{match[3]}{match[4]}") if match else path


def _only_model_in(folder: Path) -> Path:
    for pattern in ("*", "*/*"):  # Hugging Face repositories keep shards in a folder per type
        models = {
            _sibling(path, 1): path
            for path in sorted(folder.glob(pattern))
            if path.suffix.lower() == ".gguf"
            and not path.name.startswith(".")
            and not re.search("mmproj|^imatrix", path.name, re.IGNORECASE)
        }
        if len(models) > 1:
            names = ", ".join(str(path.relative_to(folder)) for path in models)
            raise ModelError(
                folder, f"the folder holds several models: {names}", "Name one of them"
            )
        if models:
            return models.popitem()[1]
    raise ModelError(folder, "the folder holds no GGUF file", "Check the path")


def open_shards(location: str | os.PathLike[str]) -> Shards:
    """`location` is a file, any of a model's shards, or a folder that holds one model."""
    path = Path(os.path.expanduser(os.fsdecode(location)))
    if os.path.isdir(path):
        path = _only_model_in(path)
    given = read_header(path)
    count = given.metadata.get("split.count", 0)
    if not isinstance(count, int) or count > MAX_SHARDS:
        raise ModelError(
            path, f"split.count is {count!r}; the limit is {MAX_SHARDS}", _SAME_DOWNLOAD
        )
    if count <= 1:
        return Shards([given], [])

    # One link at a time: in the Hugging Face cache, the last one leads to a nameless blob.
    while not SHARD_NAME.fullmatch(path.name):
        if not path.is_symlink():
            cause = f"this is one of {count} shards, but its name lacks -0000N-of-{count:05}.gguf"
            raise ModelError(given.path, cause, _SAME_DOWNLOAD)
        path = path.parent / path.readlink()
    shards = Shards([], [])
    for number in range(count):
        sibling = _sibling(path, number + 1)
        if not sibling.exists():
            shards.missing.append(sibling)
            if number == 0:
                raise missing_shard(shards.missing, "the model's metadata")
            continue
        header = given if sibling == path else read_header(sibling)
        total = given.metadata.get("split.tensors.count")
        expected = {"split.no": number, "split.count": count, "split.tensors.count": total}
        for key, value in expected.items():
            if header.metadata.get(key) != value:
                cause = f"{key} is {header.metadata.get(key)} in this shard, and should be {value}"
                raise ModelError(sibling, cause, _SAME_DOWNLOAD)
        shards.headers.append(header)
    return shards
