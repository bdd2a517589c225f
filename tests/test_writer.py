"""Whatever is written reads back, and writing harms no other file."""

import os
import pickle
import stat

import gguf
import numpy as np
import pytest

from moe_cpu import Architecture, ModelError, Tensor, load, supported_types, write_gguf
from moe_cpu.files.writer import TensorStream
from moe_cpu.synthetic import random_tensor
from moe_cpu.weights.formats import FORMATS
from tests.support import block, keys, linux_only, same_bits, tokens, write, write_shards

VALUES = [
    *(0, 2**31, 2**32, 2**63, -1, -(2**31) - 1, True, 0.5, 1e300, 1e-300, "", "naïve\0"),
    *(np.uint8(200), np.int16(-3), np.uint64(7), np.int64(5), np.float64(0.25), np.True_),
    *([], [1, 2], [1, 2**31], [-1, 2**40], [0, 7.5], (True, False), ["a", ""], [[1], [2, 3]]),
    *(np.arange(3, dtype=np.uint16), np.ones(2), np.zeros(0, np.float32)),
]
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": ["a", "é", b"\xff\xfe"],
    "tokenizer.ggml.scores": [0.5, 1.0, 2.0],
    "tokenizer.ggml.token_type": [1, 1, 3],
    "tokenizer.ggml.bos_token_id": 2,
}


def copy(model, path, **options):
    write_gguf(path, model.architecture, model.metadata, model.tensors, **options)
    return path


def assert_holds(path, tensors):
    found = load(path).tensors
    assert list(found) == list(tensors)
    for name, tensor in tensors.items():
        assert (found[name].type, found[name].shape) == (tensor.type, tensor.shape)
        assert same_bits(found[name].packed, tensor.packed)


def test_whatever_is_written_reads_back_here_and_in_gguf(tmp_path, rng):
    path = tmp_path / "model.gguf"
    for _ in range(150):
        metadata = {f"key{i}": VALUES[i] for i in rng.permutation(len(VALUES))[:6]}
        if rng.random() < 0.5:
            metadata["general.alignment"] = 1 << rng.integers(13)
        tensors = {}
        for name in "abc"[: rng.integers(4)]:
            format = FORMATS[rng.choice([*supported_types(), *["Q2_0"] * 10])]
            shape = (
                *rng.integers(1, 4, rng.integers(4)),
                format.block_weights * rng.integers(1, 3),
            )
            tensors[name] = Tensor(rng.bytes(format.nbytes(shape)), format.name, shape)
        write_gguf(path, "llama", metadata, tensors, overwrite=True)
        assert_holds(path, tensors)
        ours = load(path).metadata
        expected = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in metadata.items()}
        for key, value in expected.items():
            assert ours[key] == (list(value) if isinstance(value, tuple) else value)
        if all(t.type in gguf.GGMLQuantizationType.__members__ for t in tensors.values()):
            reader = gguf.GGUFReader(path)
            assert [t.data.tobytes() for t in reader.tensors] == [
                t.packed.tobytes() for t in tensors.values()
            ]
            for key in metadata:
                if ours[key] not in ([], [[1], [2, 3]]):  # which gguf can only skip
                    assert reader.fields[key].contents() == ours[key]


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("general.alignment", value) for value in (0, 48, 32.0, "32", True, 2**40)),
        *(("odd", value) for value in (None, {}, 2**64, 1j, [1, "a"], "\udc80", nested(9))),
        ("odd", "x" * (1 + 2**24)),
        ("general.architecture", "qwen3moe"),
        ("split.count", 3),
        ("split.count", "3"),
        ("GGUF.version", 3),
        ("k" * 1025, 1),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_key_that_could_not_be_read_back_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(ValueError, match=key):
        write_gguf(tmp_path / "model.gguf", "llama", {key: value}, block())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("deep", random_tensor("F32", (2,) * 5)),
        ("n" * 1025, random_tensor("F32", (2,))),
        ("floats", np.ones(4)),
        ("ragged", TensorStream("Q8_0", (2, 33), [])),
        ("short", TensorStream("F32", (4, 8), [random_tensor("F32", (2, 8))])),
        ("mixed", TensorStream("F16", (2, 8), [random_tensor("BF16", (2, 8))])),
    ],
    ids=lambda value: str(value)[:10],
)
def test_a_tensor_that_could_not_be_read_back_is_refused_by_name(tmp_path, name, tensor):
    path = tmp_path / "model.gguf"
    path.write_bytes(b"precious")
    with pytest.raises((ValueError, TypeError), match=name):
        write_gguf(path, "llama", {}, {name: tensor}, overwrite=True)
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("model.gguf", b"precious")]


def test_a_copy_of_ggufs_file_has_the_same_bytes(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    for kind in gguf.GGUFValueType:
        if kind.name not in ("STRING", "ARRAY"):
            writer.add_key_value(f"one.{kind.name}", 1, kind)
            for prefix in ("many", "tokenizer"):
                writer.add_key_value(
                    f"{prefix}.{kind.name}", [1, 0], gguf.GGUFValueType.ARRAY, kind
                )
    for key, value in TOKENIZER.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_custom_alignment(64)
    writer.add_tensor("floats", np.ones((3, 5), np.float16))
    writer.add_tensor("integers", np.arange(7, dtype=np.int32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    model = load(tmp_path / "theirs.gguf")
    plain = pickle.loads(pickle.dumps(model.metadata | {}))
    write_gguf(tmp_path / "plain.gguf", "llama", plain, model.tensors)
    for path in (copy(model, tmp_path / "ours.gguf"), tmp_path / "plain.gguf"):
        assert path.read_bytes() == model.path.read_bytes()


def test_the_tokenizer_can_be_read_after_closing_but_not_after_truncation(tmp_path):
    path = write(tmp_path / "model.gguf", keys() | TOKENIZER)
    with load(path) as closed:
        still_open = load(path)
    if os.name == "posix":
        os.truncate(path, 0)
        with pytest.raises(ModelError, match="truncated"):
            still_open.metadata["tokenizer.ggml.tokens"]
    assert closed.metadata["tokenizer.ggml.tokens"] == ["a", "é", "\ufffd\ufffd"]


def test_shards_can_be_merged_or_written_under_their_own_names(tmp_path):
    first, second = write_shards(tmp_path / "old", keys(), [block(0), block(1)])
    model = load(first)
    assert_holds(copy(model, tmp_path / "merged.gguf"), block(0) | block(1))
    for index, shard in enumerate((first, second)):
        metadata = model.metadata | {"split.no": index}
        write_gguf(tmp_path / shard.name, "qwen3moe", metadata, block(index))
    assert_holds(tmp_path / first.name, block(0) | block(1))


def test_an_input_is_never_replaced(tmp_path):
    source = tmp_path / "weights"
    source.write_bytes(b"precious")
    os.link(source, tmp_path / "alias")
    with pytest.raises(FileExistsError):
        write_gguf(source, "llama", {}, block())
    for path in (source, tmp_path / "alias"):
        with pytest.raises(ValueError, match="would overwrite an input"):
            write_gguf(path, "llama", {}, block(), overwrite=True, inputs=[source])
    mapped = {"t": Tensor(np.memmap(source, mode="r"), "F32", (2,))}
    with pytest.raises(ValueError, match="would overwrite an input"):
        write_gguf(source, "llama", {}, mapped, overwrite=True)
    assert source.read_bytes() == b"precious"


@linux_only
def test_a_model_is_rewritten_from_its_own_tensors_only_if_nothing_is_lost(tmp_path):
    path = write(tmp_path / "model.gguf", keys() | TOKENIZER)
    model, before = load(path), path.read_bytes()
    some = {"up": model.tensors["blk.0.ffn_up_exps.weight"][2:]}
    for metadata, tensors, lost in (
        (keys(), model.tensors, "tokenizer"),
        (model.metadata, some, "blk"),
    ):
        with pytest.raises(ValueError, match=f"would lose {lost}"):
            write_gguf(path, "qwen3moe", metadata, tensors, overwrite=True)
    assert path.read_bytes() == before
    write_gguf(path, "qwen3moe", model.metadata | {"new": 1}, model.tensors, overwrite=True)
    assert load(path).metadata == model.metadata | {"new": 1}
    assert_holds(path, block())


@linux_only
def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    real, link = tmp_path / "elsewhere" / "blob", tmp_path / "model.gguf"
    write(real).chmod(0o600)
    link.symlink_to(real)
    write_gguf(link, "llama", {}, block(1), overwrite=True)
    assert (link.readlink(), stat.S_IMODE(real.stat().st_mode)) == (real, 0o600)
    assert_holds(real, block(1))


@linux_only
def test_what_is_not_a_regular_file_is_never_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "folder").mkdir()
    before = {path: path.lstat().st_mode for path in tmp_path.iterdir()}
    for path in before:
        with pytest.raises(OSError, match=path.name):
            write_gguf(path, "llama", {}, block(), overwrite=True)
    assert before == {path: path.lstat().st_mode for path in tmp_path.iterdir()}


def test_a_model_pickles_as_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "here" / "model.gguf", keys("brand-new")).parent)
    model = load("model.gguf", architecture=Architecture(normalize=False))
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(model)
    assert len(pickled) < 2000
    assert same_bits(pickle.loads(pickled).layers[0](tokens()), model.layers[0](tokens()))
    model.close()
    write(tmp_path / "other.gguf", tensors=block(1, "Q8_0")).replace(tmp_path / "here/model.gguf")
    with pytest.raises(ModelError, match="changed since"):
        pickle.loads(pickled)
