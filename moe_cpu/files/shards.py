"""From one file of a model to all of its shards."""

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


def sibling(path: Path, number: int) -> Path:
    """The shard with this number, counted from 1. `path` itself, if it is not named as a shard."""
    match = SHARD_NAME.fullmatch(path.name)
    return path.with_name(f"{match[1]}-{number:05}-of-{match[3]}{match[4]}") if match else path


def open_shards(path: Path, unfinished: bool = False) -> Shards:
    """`path` is a whole file, or any shard. An `unfinished` first shard may have any name."""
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
            if unfinished and given.metadata.get("split.no") == 0:
                return Shards([given], [Path(f"shard {n + 1} of {count}") for n in range(1, count)])
            cause = f"this is one of {count} shards, but its name lacks -0000N-of-{count:05}.gguf"
            raise ModelError(given.path, cause, _SAME_DOWNLOAD)
        path = path.parent / path.readlink()
    shards = Shards([], [])
    for number in range(count):
        shard = sibling(path, number + 1)
        if not shard.exists():
            shards.missing.append(shard)
            if number == 0:
                raise missing_shard(shards.missing, "the model's metadata")
            continue
        header = given if shard == path else read_header(shard)
        total = given.metadata.get("split.tensors.count")
        expected = {"split.no": number, "split.count": count, "split.tensors.count": total}
        for key, value in expected.items():
            if header.metadata.get(key) != value:
                cause = f"{key} is {header.metadata.get(key)} in this shard, and should be {value}"
                raise ModelError(shard, cause, _SAME_DOWNLOAD)
        shards.headers.append(header)
    return shards
