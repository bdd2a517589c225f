"""How much memory a model takes and a token reads."""

import sys
from typing import NamedTuple

from moe_cpu.files.contents import Contents
from moe_cpu.models import roles

# Tables of which a token reads only its own rows.
_LOOKED_UP = ("token_embd", "position_embd", "tid2eid", "engram_embd")
# Ollama keeps these in the model's file: vision and audio encoders, and multi-token prediction.
_NOT_FOR_TEXT = ("v.", "a.", "s.", "mm.", "mtp.")


class Footprint(NamedTuple):
    """In bytes. With shards missing, the blocks in them are taken to be like the others."""

    total: int
    read_by_moe_layers: int  # for one token
    read_by_the_rest: int  # attention, dense layers and the head; not the KV cache
    routed: int = 0  # all the routed experts
    read_of_routed: int = 0  # which is part of `read_by_moe_layers`


def _routed_share(contents: Contents, index: int) -> float:
    """The fraction of a block's routed experts that one token uses."""
    top_k = contents.metadata.get(f"{contents.architecture}.expert_used_count")
    if isinstance(top_k, list) and index < len(top_k):
        top_k = top_k[index]
    block = contents.moe_tensors(index)
    stacks = [t.shape[0] for name, t in block.items() if "_exps." in name and len(t.shape) == 3]
    separate = {match[2] for name in block if (match := roles.OF_ONE_EXPERT.fullmatch(name))}
    count = max(stacks, default=len(separate))
    return top_k / count if isinstance(top_k, int) and 0 < top_k < count else 1


def _of_block(contents: Contents, index: int) -> Footprint:
    tensors, moe = contents.blocks[index], contents.moe_tensors(index)
    routed = in_moe = in_rest = 0
    for name, tensor in tensors.items():
        if any(word in name for word in _LOOKED_UP):
            continue
        if name not in moe:
            in_rest += tensor.nbytes
        elif "exps." in name or roles.OF_ONE_EXPERT.fullmatch(name):
            routed += tensor.nbytes
        else:
            in_moe += tensor.nbytes
    total = sum(tensor.nbytes for tensor in tensors.values())
    chosen = round(routed * _routed_share(contents, index))
    return Footprint(total, in_moe + chosen, in_rest, routed, chosen)


def footprint(contents: Contents) -> Footprint | None:
    """None if no whole block has been downloaded yet."""
    blocks = {index: _of_block(contents, index) for index in contents.blocks}
    if contents.missing_shards:
        layers = [index for index in contents.moe_blocks() if index in blocks]
        if not layers:
            return None
        fullest = max(layers, key=lambda index: len(contents.moe_tensors(index)))
        for index in contents.moe_blocks():
            if len(contents.moe_tensors(index)) < len(contents.moe_tensors(fullest)):
                blocks[index] = blocks[fullest]
    extra = contents.count("nextn_predict_layers")  # which plain decoding does not run
    end = contents.count("block_count") - extra if extra and not contents.companion else sys.maxsize
    run = [block for index, block in blocks.items() if index < end]
    outside = {name: t.nbytes for name, t in contents.items() if not name.startswith("blk.")}
    read = {
        name: size
        for name, size in outside.items()
        if not name.startswith(_NOT_FOR_TEXT) and not any(word in name for word in _LOOKED_UP)
    }
    read.setdefault("output.weight", outside.get("token_embd.weight", 0))  # a tied head
    return Footprint(
        sum(outside.values()) + sum(block.total for block in blocks.values()),
        sum(block.read_by_moe_layers for block in run),
        sum(read.values()) + sum(block.read_by_the_rest for block in run),
        sum(block.routed for block in blocks.values()),
        sum(block.read_of_routed for block in run),
    )
