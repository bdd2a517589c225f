"""Finding the model among a repository's files, and saying what the others are."""

import re
import subprocess

import pytest

from moe_cpu import ModelError, load
from moe_cpu.synthetic import random_tensor
from tests.support import block, gguf_bytes, keys, linux_only, write, write_shards

SOME = random_tensor("F32", (4, 8))
DENSE = {"blk.0.ffn_down.weight": SOME}
NEXT = block(1) | {"token_embd.weight": SOME}
# The words that describe it, its keys and its tensors.
COMPANIONS = [
    ("LoRA adapter", keys() | {"general.type": "adapter"}, {"blk.0.attn_q.weight.lora_b": SOME}),
    ("LoRA adapter", keys(), {"blk.0.ffn_up_exps.weight.lora_a": SOME}),
    ("importance", {"general.type": "imatrix"}, {"blk.0.ffn_up_exps.weight.counts": SOME}),
    ("projector", {"general.architecture": "clip"}, {"mm.0.weight": SOME}),
    ("control vector", {"general.architecture": "controlvector"}, {"direction.1": SOME}),
    ("draft", keys("eagle3"), DENSE),
    ("draft", keys("dflash"), block()),
    ("draft", keys("newdraft", target_layers=[1]), block()),
    ("multi-token", keys(nextn_predict_layers=1), NEXT),
    ("multi-token", keys(), NEXT | {"blk.1.nextn.eh_proj.weight": SOME}),
    ("without weights", keys(expert_count=8), {}),
]


@pytest.mark.parametrize("place", ["", "Q2_0", "snapshots/0123abc/Q2_0"])
def test_the_model_is_told_from_its_companions_by_headers_alone(tmp_path, place):
    for number, (_, *contents) in enumerate(COMPANIONS):
        write(tmp_path / f"Model-Q{number}.gguf", *contents)
    write(tmp_path / "small-dense-draft.gguf", keys("qwen3"), DENSE)
    write_shards(tmp_path, keys(nextn_predict_layers=1), [{}, NEXT])
    (tmp_path / "._Model.gguf").write_bytes(b"\0\5\26\7")
    (tmp_path / "not-pulled.gguf").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    with_prediction = keys(nextn_predict_layers=1), block(0) | NEXT
    model = write(tmp_path / place / "mmproj-mtp-imatrix.gguf", *with_prediction)
    assert load(tmp_path).path == model


@pytest.mark.parametrize(("words", "metadata", "tensors"), COMPANIONS)
def test_a_companion_alone_is_named_for_what_it_is(tmp_path, words, metadata, tensors):
    path = write(tmp_path / "model.gguf", metadata, tensors)
    with pytest.raises(ModelError, match=rf"holds no model: model\.gguf is .*{words}"):
        load(tmp_path)
    model = load(path)
    if words == "multi-token":
        assert model.layers[1].router
    elif model.architecture != "dflash":
        with pytest.raises(ModelError, match=words):
            model.layers[0]


def test_a_broken_file_is_reported_rather_than_a_dense_model_opened(tmp_path):
    dense = write(tmp_path / "dense.gguf", keys("qwen3"), DENSE)
    assert load(tmp_path).path == dense
    (tmp_path / "model.gguf").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ModelError, match=r"model\.gguf: .*Git LFS"):
        load(tmp_path)


@linux_only
def test_links_to_one_file_are_one_model_and_a_file_may_lack_its_ending(tmp_path):
    blob = write(tmp_path / "sha256-0123")
    assert load(tmp_path).path == blob
    for name in ("a.gguf", "b.gguf"):
        (tmp_path / name).symlink_to(blob)
    assert load(tmp_path).path.samefile(blob)
    blob.unlink()
    with pytest.raises(ModelError, match="a link to"):
        load(tmp_path)


@linux_only
@pytest.mark.parametrize(
    "endings",
    [
        [f".part{number}of11" for number in range(1, 12)],
        ["-split-a", "-split-b"],
        [".partaa", ".partab"],
        [".001", ".002", ".003"],
    ],
)
def test_the_remedy_for_a_file_that_was_cut_up_works(tmp_path, endings):
    data = gguf_bytes(keys(), block())
    pieces = [tmp_path / f"my model.gguf{ending}" for ending in endings]
    step = len(data) // len(pieces) + 1
    for number, piece in enumerate(pieces):
        piece.write_bytes(data[number * step :][:step])
    for path in (pieces[0], pieces[-1], tmp_path / "my model.gguf", tmp_path):
        with pytest.raises(ModelError, match=f"one of {len(pieces)} parts") as caught:
            load(path)
    subprocess.run(
        re.search("`(.*)`", caught.value.remedy)[1], shell=True, cwd=tmp_path, check=True
    )
    assert load(tmp_path).path.read_bytes() == data


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("model.safetensors", b'<\0\0\0\0\0\0\0{"a":', "safetensors file.*moe-cpu pack"),
        ("model.bin", b"PK\3\4" + bytes(26) + b"archive/data.pkl", "PyTorch checkpoint"),
        ("model.bin", b"tjgg\3\0\0\0", "before GGUF"),
        ("model.gguf.zst", b"\x28\xb5\x2f\xfd", "compressed archive"),
        ("model.llamafile", b"MZqFpD='\n", "llamafile.*unzip"),
        ("latest", b'{"schemaVersion":2}', "Ollama manifest"),
        ("model.gguf", b"Entry not found", "server's error"),
        ("model.gguf", bytes(4096), "zeros. Finish the download"),
        ("model.gguf.part2of3", b"\1\2\3\4", "Download all the parts"),
        ("model.gguf.part", b"GGUF\3\0\0\0", "truncated.*Finish the download"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ModelError, match=words):
        load(tmp_path / name)


def test_a_checkpoint_a_repository_and_a_link_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ModelError, match="checkpoint with no GGUF file and no safetensors"):
        load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"")
    for path, words in {
        tmp_path: "Hugging Face checkpoint.*moe-cpu pack",
        "owner/Model-GGUF": "hf download",
        "https://example.org/model.gguf": "a link, not a file",
    }.items():
        with pytest.raises(ModelError, match=words):
            load(path)


@pytest.mark.parametrize(
    ("type_id", "words"),
    [
        (212, "212 .Q4_K_R4, of ik_llama.cpp, with interleaved rows.*repacked from"),
        (135, "IQ2_BN, of ik_llama.cpp"),
        (31, "Q4_0_4_4.*retired"),
        (4, "type 4 .*Ollama.*Download the model again"),
        (999, "999 .which neither"),
    ],
)
def test_another_forks_type_is_named(tmp_path, type_id, words):
    with pytest.raises(ModelError, match=words):
        load(write(tmp_path / "model.gguf", type_ids={"Q2_0": type_id})).layers[0]
