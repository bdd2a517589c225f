"""What a model's files hold: keys, and tensors by name and by block."""

import os
import re

from moe_cpu.errors import ModelError
from moe_cpu.files.shards import missing_shard, open_shards
from moe_cpu.files.signatures import DOWNLOAD_AGAIN
from moe_cpu.files.tensors import map_tensors
from moe_cpu.weights.tensor import Tensor

MAX_BLOCKS = 4096
_IN_BLOCK = re.compile(r"blk\.(0|[1-9][0-9]{0,17})\.(.*)", re.DOTALL)
_OF_MOE = re.compile(r"ffn_gate_inp\.|exp_probs_b|ffn_(?!norm)\w+_(exps|shexp)\.")


class Contents(dict[str, Tensor]):
    """Looking up a tensor that may be in a missing shard raises ModelError."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        headers, self.missing_shards = open_shards(location)
        super().__init__(map_tensors(headers))
        self.paths = [header.path for header in headers]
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

    def moe_tensors(self, index: int) -> dict[str, Tensor]:
        return {name: t for name, t in self.blocks.get(index, {}).items() if _OF_MOE.match(name)}

    def moe_blocks(self) -> list[int]:
        """With a shard missing, any block that is not seen to be dense may be one."""
        found = {i for i in self.blocks if any("shexp" not in name for name in self.moe_tensors(i))}
        first, count, experts = (
            self.metadata.get(f"{self.architecture}.{key}", 0)
            for key in ("leading_dense_block_count", "block_count", "expert_count")
        )
        if (
            self.missing_shards
            and (experts or found)
            and isinstance(first, int)
            and isinstance(count, int)
        ):
            unseen = range(max(0, first), min(count, MAX_BLOCKS))
            found.update(index for index in unseen if f"blk.{index}.ffn_down.weight" not in self)
        return sorted(found)
