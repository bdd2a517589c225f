"""Saving a model with fewer experts."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from tqdm import tqdm

from moe_cpu.errors import ModelError
from moe_cpu.files.shards import missing_shard
from moe_cpu.files.target import StrPath
from moe_cpu.files.writer import TensorStream, write_gguf
from moe_cpu.models import roles
from moe_cpu.models.model import Model
from moe_cpu.weights.tensor import Tensor

type Kept = Iterable[int] | Mapping[int, Iterable[int]]


def _ids_by_layer(model: Model, keep: Kept) -> dict[int, list[int]]:
    if not isinstance(keep, Mapping):
        keep = dict.fromkeys(model.layers, tuple(keep))
    if set(keep) != set(model.layers):
        raise ValueError(f"keep must name the MoE layers, {list(model.layers)}, not {list(keep)}")
    kept = {}
    for index in model.layers:
        given = list(keep[index])
        if any(isinstance(id, bool) for id in given):
            raise TypeError("keep takes the ids of experts, not a mask")
        kept[index] = sorted(map(operator.index, given))
    counts = sorted({len(ids) for ids in kept.values()})
    if len(counts) > 1:
        raise ValueError(f"a GGUF has the same number of experts in every layer, not {counts}")
    return kept


def _check_ids(model: Model, index: int, ids: list[int]) -> None:
    count, reader = model.layers[index].experts.count, model.block_reader(index)
    if len(set(ids)) < len(ids) or not all(0 <= id < count for id in ids):
        raise ValueError(f"layer {index} needs different ids from 0 to {count - 1}, not {ids}")
    top_k, (groups, groups_used) = reader.count("expert_used_count"), reader.groups()
    least = max(top_k, 2)  # llama.cpp takes a model with one expert for dense
    if groups > 1:
        least = groups * max(2, -(-top_k // max(1, groups_used)))
        sizes = Counter(id * groups // count for id in ids)
        if any(sizes[group] * groups != len(ids) for group in range(groups)):
            raise ValueError(
                f"layer {index} routes among {groups} groups of {count // groups} adjacent "
                "experts, and must keep the same number from each"
            )
    if len(ids) < least:
        raise ValueError(f"layer {index} must keep at least {least} experts, not {len(ids)}")


def _entries(tensor: Tensor, ids: list[int], count: int) -> Tensor | TensorStream:
    """Of a tensor that has `count` entries along its first axis, not counting axes of one."""
    axis = next((axis for axis, size in enumerate(tensor.shape) if size > 1), None)
    if axis is None:  # one value for all
        return tensor
    if tensor.shape[axis] != count:
        raise ValueError(f"{tensor} does not have an entry for each of {count} experts")
    shape = (*tensor.shape[:axis], len(ids), *tensor.shape[axis + 1 :])
    if axis == len(shape) - 1:
        return Tensor(tensor.packed.reshape(count, -1)[ids], tensor.type, shape)
    return TensorStream(tensor.type, shape, [tensor[(0,) * axis][id] for id in ids])


def _pruned_block(
    model: Model, index: int, ids: list[int]
) -> Iterator[tuple[str, Tensor | TensorStream]]:
    count = model.layers[index].experts.count
    for name, tensor in model.block_reader(index).block.items():
        if roles.TIED_TO_IDS.fullmatch(name):
            cause = f"{tensor.name} depends on the ids of the experts, so none can be removed"
            raise ModelError(model.path, cause, "Mask experts while the model runs instead")
        if match := roles.OF_ONE_EXPERT.fullmatch(name):  # stacked, as llama.cpp requires
            if int(match[2]) == 0:
                own = (f"blk.{index}.ffn_{match[1]}.{id}.{match[3]}" for id in ids)
                parts = [model.tensors[name] for name in own]
                stream = TensorStream(tensor.type, (len(ids), *tensor.shape), parts)
                yield f"blk.{index}.ffn_{match[1]}_exps.{match[3]}", stream
        elif roles.FOR_EACH_EXPERT.fullmatch(name):
            yield tensor.name, _entries(tensor, ids, count)
        else:
            yield tensor.name, tensor


def prune_experts(
    model: Model, path: StrPath, keep: Kept, *, overwrite: bool = False, progress: bool = False
) -> None:
    """Saves the model as one GGUF file that has only the experts in `keep`, in their old order.

    `keep` is the ids for all layers, or a mapping from each MoE layer's index to its own, the same
    number in each. Weights are copied as they are, so nothing is quantised again.
    """
    if model.missing_shards:
        raise missing_shard(model.missing_shards, "tensors that a copy needs")
    model.require_layers()
    kept = _ids_by_layer(model, keep)
    in_moe_blocks = tuple(f"blk.{index}." for index in kept)
    tensors: dict[str, Tensor | TensorStream] = {
        name: tensor for name, tensor in model.tensors.items() if not name.startswith(in_moe_blocks)
    }
    for index, ids in kept.items():
        _check_ids(model, index, ids)
        tensors.update(_pruned_block(model, index, ids))
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith("split.")}
    metadata[f"{model.architecture}.expert_count"] = len(ids)
    streams = {name: t for name, t in tensors.items() if isinstance(t, TensorStream)}
    with tqdm(total=len(streams), desc="prune", unit=" tensors", disable=not progress) as bar:

        def counted(parts: Iterable[Tensor]) -> Iterator[Tensor]:
            yield from parts
            bar.update()

        tensors |= {name: t._replace(parts=counted(t.parts)) for name, t in streams.items()}
        write_gguf(
            path, model.architecture, metadata, tensors, overwrite=overwrite, inputs=model.paths
        )
