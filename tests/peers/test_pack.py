"""`pack` on tiny checkpoints: each agrees with transformers, or is refused by name."""

import json
import re

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import safetensors.torch
import torch
import transformers

import moe_cpu
from moe_cpu import ModelError
from moe_cpu.cli import main
from moe_cpu.integrations.pack import pack
from moe_cpu.integrations.pack.blueprint import MODEL_TYPES
from moe_cpu.testing import reference
from tests.peers.tiny_models import (
    moe_model_types,
    randomize,
    rewrite,
    save_mxfp4,
    save_tiny,
    tiny_config,
    tiny_model,
    with_vision,
)
from tests.support import ROOT, tokens, write

# Keys of other model types, which a checkpoint's config may carry all the same.
STRAY = {"routed_scaling_factor": 3.0, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
INDEX = "model.safetensors.index.json"


def block_output(decoder_layer, x):
    names = ("mlp", "block_sparse_moe", "feed_forward")
    y = next(block for name in names if (block := getattr(decoder_layer, name, None)))(x)
    y = y[0] if isinstance(y, tuple) else y
    shared = getattr(decoder_layer, "shared_mlp", None)
    return (y + shared(x) if shared else y).reshape(x.shape)


def assert_packs_like(folder, decoder):
    pack(folder, folder / "experts.gguf", "F32", overwrite=True)
    model, x = moe_cpu.load(folder / "experts.gguf"), 3 * tokens(20)[None]
    assert 1 in model.layers
    for index, layer in model.layers.items():
        expected = block_output(decoder.layers[index], torch.from_numpy(x))
        assert reference.relative_error(layer(x), expected) < 1e-5


def assert_refused(folder, cause, type="Q8_0"):
    with pytest.raises(ValueError, match=cause):
        pack(folder, folder.parent / "experts.gguf", type)
    assert [path.name for path in folder.parent.iterdir()] == [folder.name]


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_packed_layers_give_the_output_of_transformers_blocks(tmp_path, model_type, normalize):
    options = {"norm_topk_prob": normalize, "original_format": normalize}
    assert_packs_like(tmp_path, save_tiny(tmp_path, model_type, **STRAY | options).model)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("model_type", "switches"),
    [
        ("deepseek_v3", {"n_shared_experts": 0, "n_group": 1, "topk_group": 1}),
        ("glm4_moe", {"first_k_dense_replace": 0, "hidden_act": "swish"}),
        ("gpt_oss", {"hidden_act": "gelu"}),
        ("granitemoeshared", {"shared_intermediate_size": 0}),
        ("lfm2_moe", {"use_expert_bias": False}),
        ("llama4", {"interleave_moe_layer_step": 2}),
        ("mixtral", {"swiglu_limit": 1.0, "scoring_func": "sigmoid"}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("qwen3_next", {"mlp_only_layers": [0]}),
    ],
    ids=str,
)
def test_optional_switches_agree(tmp_path, model_type, switches):
    assert_packs_like(tmp_path, save_tiny(tmp_path, model_type, **switches).model)


@pytest.mark.parametrize("model_type", ["llama4", "qwen3_5_moe"])
def test_the_text_model_of_a_multimodal_checkpoint_agrees(tmp_path, model_type):
    model = randomize(transformers.AutoModelForImageTextToText.from_config(with_vision(model_type)))
    model.save_pretrained(tmp_path)
    assert_packs_like(tmp_path, next(m for m in model.modules() if hasattr(m, "embed_tokens")))


def test_every_other_moe_type_is_refused_by_name_from_its_config_alone(tmp_path):
    others = sorted(set(moe_model_types()) - set(MODEL_TYPES))
    assert len(others) > 30
    for model_type in others:
        tiny_config(model_type).save_pretrained(tmp_path / "in")
        assert_refused(tmp_path / "in", f"{model_type!r} is not one of")


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("mixtral", {"intermediate_size": 96}, "96 wide"),
        ("mixtral", {"hidden_act": "gelu"}, "activation gelu"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok=9"),
        ("mixtral", {"quantization_config": {"quant_method": "awq"}}, "quantization_config, awq"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, "expert groups"),
        ("deepseek_v2", {"mlp_bias": True}, r"shared_experts\.gate_proj\.bias"),
        ("deepseek_v3", {"first_k_dense_replace": 2}, "no layer with experts"),
        ("deepseek_v3", {"routed_scaling_factor": 0.0}, "routed_scaling_factor"),
    ],
)
def test_a_config_is_refused_before_any_weights_are_looked_for(
    tmp_path, model_type, changes, cause
):
    tiny_config(model_type, **changes).save_pretrained(tmp_path / "in")
    assert_refused(tmp_path / "in", cause, "Q2_0")


def test_models_md_claims_just_these():
    rows = re.findall(
        r"^\| `([\w-]+)` \|.*\|[^|]*transformers[^|]*\|$", (ROOT / "models.md").read_text(), re.M
    )
    assert sorted(rows) == sorted(set(MODEL_TYPES.values()))


@pytest.mark.parametrize(
    ("model_type", "pattern", "change", "cause"),
    [
        ("mixtral", r"layers\.1\.block", None, r"layers\.1\.mlp\.gate\.weight is missing"),
        ("mixtral", r"experts\.7\.", None, r"experts\.7\.w1\.weight is missing"),
        ("mixtral", r"1\.block.*\.3\.w2", None, r"layers\.1\..*experts\.3\.w2\.weight is missing"),
        ("qwen2_moe", "shared_expert_gate", None, "shared_expert_gate.weight is missing"),
        ("deepseek_v3", "shared_experts.up", None, "shared_experts.up_proj.weight is missing"),
        ("deepseek_v3", "e_score", None, "e_score_correction_bias is missing"),
        ("gpt_oss", "down_proj_bias", None, "down_proj_bias is missing"),
        ("gpt_oss", "down_proj$", lambda w: w[:7], r"down_proj gives .*\(7, 128, 64\)"),
        ("gpt_oss", "down_proj$", lambda w: w[0], "down_proj has the wrong number of dim"),
        ("mixtral", r"\.5\.w3", lambda w: w[:32], r"experts\.5\.w3\.weight has shape"),
        ("mixtral", r"experts\.", lambda w: w.to(torch.int8), r"w1\.weight is stored as I8"),
        ("gpt_oss", "gate_up_proj$", lambda w: w.to(torch.float8_e4m3fn), "stored as F8_E4M3"),
        ("mixtral", r"1\.block.*\.7\.w2", lambda w: w / 0, r"7\.w2\.weight: .*NaN or infinite"),
    ],
)
def test_a_broken_checkpoint_names_its_tensor_and_leaves_no_file(
    tmp_path, model_type, pattern, change, cause
):
    tiny_model(model_type).save_pretrained(tmp_path / "in")
    rewrite(tmp_path / "in", pattern, change)
    assert_refused(tmp_path / "in", cause)


def test_mxfp4_is_packed_exactly_and_needs_its_scales(tmp_path):
    stock = save_mxfp4(tmp_path / "in")
    assert pack(tmp_path / "in", tmp_path / "in/exact.gguf", "MXFP4").relative_error == 0
    assert_packs_like(tmp_path / "in", stock.model)
    rewrite(tmp_path / "in", "down_proj_scales", None)
    assert_refused(tmp_path / "in", "down_proj_scales is missing")


def test_the_index_says_where_each_tensor_is(tmp_path):
    folder = tmp_path / "in"
    stock = tiny_model("mixtral")
    stock.save_pretrained(folder)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / "parts").mkdir()
    shard_of = {key: "parts/a.safetensors" if "moe" in key else "absent" for key in stored}
    moved = "model.layers.1.block_sparse_moe.gate.weight"
    safetensors.torch.save_file(stored, folder / "parts/a.safetensors")
    stale = {key: -values for key, values in stored.items()}
    safetensors.torch.save_file(stale | {moved: stored[moved]}, folder / "z.safetensors")

    def index_with(shard):
        (folder / INDEX).write_text(json.dumps({"weight_map": shard_of | {moved: shard}}))

    index_with("z.safetensors")
    assert_packs_like(folder, stock.model)
    safetensors.torch.save_file({"other": torch.ones(1)}, folder / "other.safetensors")
    for shard, cause in {
        "other.safetensors": f"{moved} in other.safetensors, which lacks it",
        "gone.safetensors": "shard gone.safetensors is missing",
        "config.json": "cannot be read",
        "../z.safetensors": "outside the checkpoint",
    }.items():
        index_with(shard)
        assert_refused(folder, cause)


def test_a_revision_is_taken_from_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, branch in enumerate(("main", "other")):
        stock = save_tiny(repository / "snapshots" / (str(seed) * 40), "mixtral", seed)
        (repository / "refs" / branch).write_text(str(seed) * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    output = tmp_path / "experts.gguf"
    assert main(["pack", "someone/tiny", "--revision", "other", "-o", str(output)]) == 0
    router = moe_cpu.load(output).tensors["blk.0.ffn_gate_inp.weight"].dequantize()
    assert np.array_equal(router, stock.model.layers[0].mlp.gate.weight)
    with pytest.raises(ModelError, match="at the revision third"):
        pack("someone/tiny", tmp_path / "third.gguf", revision="third")


def test_no_input_is_overwritten_under_any_name(tmp_path):
    save_tiny(tmp_path / "in", "mixtral")
    before = {path: path.read_bytes() for path in (tmp_path / "in").iterdir()}
    shard = next((tmp_path / "in").glob("*.safetensors"))
    (tmp_path / "soft.gguf").symlink_to(shard)
    (tmp_path / "hard.gguf").hardlink_to(shard)
    for output in (*before, tmp_path / "soft.gguf", tmp_path / "hard.gguf"):
        with pytest.raises(ValueError, match="overwrite an input"):
            pack(tmp_path / "in", output, overwrite=True)
    assert {path: path.read_bytes() for path in (tmp_path / "in").iterdir()} == before


@pytest.mark.parametrize(
    ("checkpoint", "cause"),
    [
        ("./chekpoint", "no such folder"),
        ("models/chekpoint", "no such folder, and the hub gave no model"),
        ("gguf/model.gguf", "a GGUF file already"),
        ("gguf", "holds a GGUF file"),
        ("bare/config.json", "Name the checkpoint's folder"),
        ("bare", "only safetensors are read"),
        (".", "no config.json"),
    ],
)
def test_a_wrong_path_is_named_for_what_it_is(tmp_path, monkeypatch, capsys, checkpoint, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write(tmp_path / "gguf/model.gguf")
    tiny_config("mixtral").save_pretrained("bare")
    assert main(["pack", checkpoint, "-o", "out.gguf"]) == 1
    assert cause in capsys.readouterr().err


def test_a_type_that_only_llama_cpp_writes_says_so(capsys):
    with pytest.raises(SystemExit):
        main(["pack", "anything", "--type", "q4_k_m", "-o", "out.gguf"])
    assert "llama-quantize" in capsys.readouterr().err


def test_the_pack_command_reports_the_true_error(tmp_path, capsys):
    experts = save_tiny(tmp_path, "mixtral", num_hidden_layers=1).model.layers[0].mlp.experts
    output = tmp_path / "q2.gguf"
    assert main(["pack", str(tmp_path), "--type", "q2_0", "-o", str(output), "--json"]) == 0
    ours = [
        p.weight.dequantize().ravel() for p in moe_cpu.load(output).layers[0].experts.projections
    ]
    theirs = [w.numpy().ravel() for w in (*experts.gate_up_proj.chunk(2, dim=1), experts.down_proj)]
    error = reference.relative_error(np.concatenate(ours), np.concatenate(theirs))
    assert json.loads(capsys.readouterr().out)["relative_error"] == pytest.approx(error, rel=1e-4)
