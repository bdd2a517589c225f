"""Files as users have them, and files that are not what they seem."""

import os
import pickle
import struct
import sys

import gguf
import numpy as np
import pytest

import moe_cpu
from moe_cpu import Experts, ModelError, load, matmul
from moe_cpu.synthetic import Shape, random_tensor
from tests.support import (
    block,
    expert_tensors,
    gguf_bytes,
    gguf_header,
    keys,
    linux_only,
    same_bits,
    shared_expert,
    text,
    tokens,
    write,
    write_shards,
)

WHOLE = gguf_bytes(keys(), block())


def output(path, index=0):
    with load(path) as model:
        return model.layers[index](tokens())


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return output(write(tmp_path_factory.mktemp("plain") / "model.gguf"))


@pytest.fixture
def shards(tmp_path):
    """The first is empty, and block 1 spans the third and fourth."""
    second = list(block(1).items())
    extra = {"per_layer_token_embd.weight": random_tensor("F32", (2, 8))}
    groups = [{}, block(0), dict(second[:2]), dict(second[2:]), extra]
    return write_shards(tmp_path / "snapshot" / "Q2_0", keys(expert_count=8), groups)


def test_the_loader_maps_the_tensors_that_were_written(tmp_path, expected):
    with load(write(tmp_path / "model.gguf")) as model:
        for name, tensor in block().items():
            found = model.tensors[name]
            assert (found.type, found.shape) == (tensor.type, tensor.shape)
            assert same_bits(found.packed, tensor.packed)
            assert not found.packed.flags.writeable
        routing = model.layers[0].route(tokens())
    assert same_bits(Experts(*expert_tensors())(tokens(), *routing), expected)


@pytest.mark.parametrize(
    "options", [{"version": 2}, {"alignment": 1}, {"alignment": 8}, {"alignment": 4096}]
)
def test_versions_and_alignments(tmp_path, expected, options):
    tensors = {"odd": random_tensor("MXFP4", (1, 32))} | block()
    assert same_bits(output(write(tmp_path / "model.gguf", tensors=tensors, **options)), expected)


def test_odd_paths_read_only_folders_and_odd_metadata(tmp_path, expected):
    odd = {"general.name": b"\xff\x1b[2J", "nested": [[1, 2], [3]], "split.count": 0}
    path = write(tmp_path / "mes modèles [v2]" / "Größe 1.GGUF", keys() | odd)
    (path.parent / "mmproj-F16.gguf").write_bytes(b"")
    path.chmod(0o444)
    path.parent.chmod(0o555)
    for location in (path, str(path), os.fsencode(path), path.parent):
        assert same_bits(output(location), expected)
    assert load(path).metadata["nested"] == [[1, 2], [3]]
    path.parent.chmod(0o755)


def test_leading_dense_blocks_and_dense_models(tmp_path):
    dense = {"blk.0.ffn_down.weight": random_tensor("Q1_0", (16, 128))}
    model = load(write(tmp_path / "a.gguf", tensors=dense | block(1)))
    assert list(model.layers) == [1]
    with pytest.raises(KeyError, match="not one of the MoE blocks"):
        model.layers[0]
    model = load(write(tmp_path / "b.gguf", keys("qwen3"), dense))
    assert not model.layers
    name = "blk.0.ffn_down.weight"
    assert same_bits(matmul(model.tensors[name], tokens()), matmul(dense[name], tokens()))


def test_any_shard_or_their_folder_opens_the_model(shards, expected):
    for location in (*shards, shards[0].parent, shards[0].parent.parent):
        assert same_bits(output(location, 1), expected)


@linux_only
def test_hugging_face_cache_symlinks(tmp_path, shards, expected):
    for number, shard in enumerate(shards):
        shard.rename(tmp_path / f"blob{number}")
        shard.symlink_to(f"../../blob{number}")
    (tmp_path / "alias.gguf").symlink_to(shards[2])
    for location in (shards[1], shards[0].parent, tmp_path / "alias.gguf"):
        assert same_bits(output(location, 1), expected)
    with pytest.raises(ModelError, match="one of 5 shards"):
        load(tmp_path / "blob1")


def test_a_missing_shard_is_named_once_it_is_needed(shards, expected):
    shards[4].unlink()
    assert same_bits(output(shards[0], 1), expected)
    with pytest.raises(ModelError, match=shards[4].name):
        load(shards[0]).tensors["per_layer_token_embd.weight"]
    for gone in (3, 2):
        shards[gone].unlink()
        assert same_bits(output(shards[0], 0), expected)
        with pytest.raises(ModelError, match=rf"{shards[gone].name}: this shard is missing"):
            output(shards[0], 1)
    shards[0].unlink()
    with pytest.raises(ModelError, match=rf"{shards[0].name}.*metadata"):
        load(shards[1])


@pytest.mark.parametrize(
    "optional", ["ffn_down_exps.scale", "exp_probs_b.bias", "ffn_up_shexp.weight"]
)
def test_an_optional_tensor_in_a_missing_shard_is_not_taken_for_absent(tmp_path, optional):
    vector = random_tensor("F32", (8,))
    tensors = {}
    for index in (0, 1):
        tensors |= block(index) | shared_expert(index)
        tensors |= {
            f"blk.{index}.{name}": vector for name in ("ffn_down_exps.scale", "exp_probs_b.bias")
        }
    apart = {f"blk.1.{optional}": tensors.pop(f"blk.1.{optional}")}
    first, second = write_shards(tmp_path, keys("deepseek2"), [tensors, apart])
    second.unlink()
    assert np.isfinite(output(first, 0)).all()
    with pytest.raises(ModelError, match=second.name):
        output(first, 1)


def test_shards_of_different_downloads_and_folders_of_several_models(tmp_path, shards):
    shards[3].write_bytes(shards[2].read_bytes())
    with pytest.raises(ModelError, match=r"split\.no is 2"):
        load(shards[0])
    write(shards[0].with_name("other.gguf"))
    with pytest.raises(ModelError, match=r"several models.*other\.gguf"):
        load(shards[0].parent)
    with pytest.raises(ModelError, match="no GGUF file"):
        load(tmp_path)


def one_key(kind, data):
    return b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + text("key") + struct.pack("<I", kind) + data


MANY_BLOCKS = [(f"blk.{index}.x", (8,), 0, 0) for index in range(5000)]
NOT_MODELS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "empty": b"",
    "not a GGUF": b"PK\x03\x04" + bytes(100),
    "truncated.*its header": WHOLE[:100],
    "truncated.*inside tensor blk.0.ffn_down_exps": WHOLE[:-2000],
    "truncated": WHOLE[:6],
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1 is not": b"GGUF" + struct.pack("<III", 1, 0, 0),
    "count of tensors.*limit": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "count of keys.*limit": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    "length of a string.*limit": one_key(8, struct.pack("<Q", 2**63)),
    "array's length.*limit": one_key(9, struct.pack("<IQ", 4, 2**61)),
    "nesting": one_key(9, struct.pack("<IQ", 9, 1) * 2000),
    "99 is not a metadata type": one_key(99, bytes(8)),
    "a dimension of huge.*limit": gguf_header({}, [("huge", (2**42, 64), 0, 0)]),
    "number of dimensions": gguf_header({}, [("deep", (1,) * 9, 0, 0)]),
    "truncated.*before tensor far": gguf_header({}, [("far", (8,), 0, 2**63)]),
    "multiple of the alignment": gguf_header({}, [("odd", (8,), 0, 4)]) + bytes(64),
    "overlaps": gguf_header({}, [("a", (16,), 0, 0), ("b", (8,), 0, 32)]) + bytes(96),
    "appears twice": gguf_header({}, [("a", (8,), 0, 0), ("a", (8,), 0, 32)]) + bytes(64),
    "alignment is 0": gguf_header({"general.alignment": 0}, []),
    "blocks, past the limit": gguf_header({}, MANY_BLOCKS) + bytes(32),
    "split.count": gguf_header({"split.count": 2**31}, []),
}


@pytest.mark.parametrize("cause", NOT_MODELS)
def test_what_is_not_a_model_is_refused_with_file_cause_and_remedy(tmp_path, cause):
    path = tmp_path / "download.gguf"
    path.write_bytes(NOT_MODELS[cause])
    with pytest.raises(ModelError, match=rf"download\.gguf: .*{cause}.*\. \w.*\.$") as caught:
        load(path)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(ModelError, match="no such file"):
        load(tmp_path / "absent.gguf")
    if sys.platform != "win32":
        os.mkfifo(tmp_path / "pipe.gguf")
        with pytest.raises(ModelError, match="not a regular file"):
            load(tmp_path / "pipe.gguf")


def test_damaged_headers_raise_model_error_or_run(tmp_path, rng):
    extra = {"tokenizer.ggml.tokens": ["a", "bc"], "nested": [[1.0], [2.0]]}
    routing = {
        "expert_count": 8,
        "expert_group_count": 2,
        "expert_group_used_count": 1,
        "expert_gating_func": 2,
    }
    metadata = keys("glm5-next", swiglu_clamp_exp=[1.0, 2.0], **routing) | extra
    tensors = block() | shared_expert() | {"blk.0.exp_probs_b.bias": random_tensor("F32", (8,))}
    whole, path, outcomes = gguf_bytes(metadata, tensors), tmp_path / "fuzzed.gguf", set()
    header_size = len(whole) - sum(tensor.nbytes for tensor in tensors.values())
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 1500))):
        data = bytearray(whole)
        for at in rng.integers(0, header_size, rng.integers(1, 4)):
            data[at] = rng.choice([0, 1, 2, 8, 9, 0x7F, 0xFF, rng.integers(256)])
        path.unlink(missing_ok=True)
        path.write_bytes(data[: rng.integers(len(data))] if rng.random() < 0.05 else data)
        try:
            with load(path) as model:
                for layer in model.layers.values():
                    outcomes.add(layer(tokens(1, layer.hidden)).dtype.name)
        except ModelError as error:
            outcomes.add(str(error).isprintable())
    assert outcomes == {"float32", True}


@pytest.mark.parametrize(("type_id", "named"), [(156, "156"), (43, "F8_E4M3"), (26, "I32")])
def test_an_unsupported_type_matters_only_where_it_is_needed(tmp_path, expected, type_id, named):
    spare = {"spare.weight": random_tensor("Q8_0", (4, 32))}
    path = write(tmp_path / "a.gguf", tensors=spare | block(), type_ids={"Q8_0": type_id})
    assert same_bits(output(path), expected)
    with pytest.raises(ModelError, match=rf"spare\.weight.*{named}"):
        matmul(load(path).tensors["spare.weight"], tokens(1, 32))
    with pytest.raises(ModelError, match=rf"ffn_gate_exps\.weight.*{named}"):
        output(write(tmp_path / "b.gguf", type_ids={"Q2_0": type_id}))


@pytest.mark.parametrize(("type_name", "type_id"), [("Q2_0", 42), ("PQ2_0", 42), ("PQ2_0", 142)])
@pytest.mark.parametrize("count", [1, 3])
def test_the_two_layouts_of_type_42_are_told_apart(tmp_path, type_name, type_id, count):
    tensors = {f"t{i}": random_tensor(type_name, (40, 256), i) for i in range(count)}
    model = load(write(tmp_path / "model.gguf", tensors=tensors, type_ids={type_name: type_id}))
    for name, tensor in tensors.items():
        assert model.tensors[name].type == type_name
        assert same_bits(model.tensors[name].dequantize(), tensor.dequantize())


def test_an_ambiguous_type_42_is_refused(tmp_path):
    model = load(write(tmp_path / "model.gguf", tensors={"t": random_tensor("Q2_0", (1, 128))}))
    with pytest.raises(ModelError, match="ambiguous"):
        model.tensors["t"].dequantize()


def test_a_download_cut_off_at_the_size_of_the_other_layout_is_not_misread(tmp_path):
    shape = Shape(128, 128, 8, 2)
    path = tmp_path / "model.gguf"
    path.write_bytes(gguf_bytes(keys(), block(shape=shape))[: -2 * 8 * 128])
    with pytest.raises(ModelError, match="truncated"):
        load(path)


def test_tensors_of_an_unknown_folding_are_refused_and_others_are_not(tmp_path):
    folded = {
        "prism.hadamard.version": 1,
        "prism.hadamard.weight_names": ["q", "blk.1.ffn_down_exps.weight"],
    }
    tensors = block(0) | block(1) | {"q": random_tensor("Q8_0", (4, 128))}
    model = load(write(tmp_path / "model.gguf", keys() | folded, tensors))
    assert np.isfinite(model.layers[0](tokens())).all()
    with pytest.raises(ModelError, match=r"blk\.1\.ffn_down_exps\.weight is Hadamard-folded"):
        model.layers[1]
    with pytest.raises(ModelError, match="Hadamard"):
        matmul(model.tensors["q"], tokens())


def test_ggufs_own_reader_opens_what_we_write(tmp_path):
    tensors = block(types=("Q8_0", "MXFP4", "BF16"))
    moe_cpu.write_gguf(tmp_path / "model.gguf", "llama", {"llama.expert_count": 8}, tensors)
    reader = gguf.GGUFReader(tmp_path / "model.gguf")
    assert reader.fields["llama.expert_count"].types == [gguf.GGUFValueType.UINT32]
    found = {
        t.name: (t.tensor_type.name, tuple(t.shape[::-1]), t.data.tobytes()) for t in reader.tensors
    }
    assert found == {name: (t.type, t.shape, t.packed.tobytes()) for name, t in tensors.items()}


def test_a_large_vocabulary_is_read_on_demand(tmp_path, expected):
    vocabulary = {"tokenizer.ggml.tokens": [f"token{i}" for i in range(248_000)]}
    path = write(tmp_path / "model.gguf", vocabulary | keys())
    assert "token0" not in repr(load(path).metadata)
    assert load(path).metadata == vocabulary | keys() | {"tokenizer.vocab_size": 248_000}
    assert same_bits(output(path), expected)
