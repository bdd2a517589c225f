"""What a model's files hold: keys, and tensors by name and by block."""

import os
import re
from pathlib import Path

from moe_cpu.errors import ModelError
from moe_cpu.files.folders import only_model_in
from moe_cpu.files.purposes import OF_MOE, companion_kind
from moe_cpu.files.shards import Shards, missing_shard, open_shards
from moe_cpu.files.signatures import DOWNLOAD_AGAIN
from moe_cpu.files.tensors import as_if_whole, map_tensors
from moe_cpu.weights.tensor import Tensor

MAX_BLOCKS = 4096
_IN_BLOCK = re.compile(r"blk\.(0|[1-9][0-9]{0,17})\.(.*)", re.DOTALL)


class Contents(dict[str, Tensor]):
    """Looking up a tensor that may be in a missing shard raises ModelError.

    With `unfinished`, a file that ends after its header is taken, and its weights read as zeros.
    That is only for describing a download.
    """

    def __init__(self, location: str | os.PathLike[str] | Shards, unfinished: bool = False) -> None:
        if not isinstance(location, Shards):
            path = Path(os.path.expanduser(os.fsdecode(location)))
            location = open_shards(only_model_in(path) if os.path.isdir(path) else path, unfinished)
        found, self.missing_shards = location
        headers = [as_if_whole(header) for header in found] if unfinished else found
        self.missing_bytes = sum(len(h.data) for h in headers) - sum(len(h.data) for h in found)
        self.companion = companion_kind(headers)
        super().__init__(map_tensors(headers))
        self.paths = [header.path for header in headers]
        self.watches = [header.data.watch for header in headers]
        self.location = self.paths[0].absolute()
        # The size and time of each file, by name.
        self.versions = {
            h.path.name: (h.data.status.st_size, h.data.status.st_mtime_ns) for h in headers
        }
        self.metadata = headers[0].metadata
        self.architecture = str(self.metadata.get("general.architecture", ""))
        # By index, and then by name less "blk.N.".
        self.blocks: dict[int, dict[str, Tensor]] = {}
        for name, tensor in self.items():
            if match := _IN_BLOCK.fullmatch(name):
                self.blocks.setdefault(int(match[1]), {})[match[2]] = tensor
        if len(self.blocks) > MAX_BLOCKS:
            cause = f"it has {len(self.blocks)} blocks, past the limit of {MAX_BLOCKS}"
            raise ModelError(self.paths[0], cause, DOWNLOAD_AGAIN)
        self.names_in_blocks = {name for block in self.blocks.values() for name in block}

    def __missing__(self, name: str) -> Tensor:
        raise missing_shard(self.missing_shards, name) if self.missing_shards else KeyError(name)

    def count(self, key: str) -> int:
        """The architecture's key of this name, or 0 if that is not a whole number."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) else 0

    def moe_tensors(self, index: int) -> dict[str, Tensor]:
        return {name: t for name, t in self.blocks.get(index, {}).items() if OF_MOE.match(name)}

    def moe_blocks(self) -> list[int]:
        """With a shard missing, any block that is not seen to be dense may be one."""
        found = {i for i in self.blocks if any("shexp" not in name for name in self.moe_tensors(i))}
        if self.missing_shards and (self.count("expert_count") or found):
            first, count = self.count("leading_dense_block_count"), self.count("block_count")
            unseen = range(max(0, first), min(count, MAX_BLOCKS))
            found.update(index for index in unseen if f"blk.{index}.ffn_down.weight" not in self)
        return sorted(found)
