"""llama.cpp as the judge of formats, accuracy and architectures."""

import contextlib
import dataclasses
import re

import numpy as np
import pytest

pytest.importorskip("llama_cpp")

import moe_cpu
from moe_cpu import Experts, Tensor
from moe_cpu.bench import ggml
from moe_cpu.models.spellings import ALIASES
from moe_cpu.synthetic import Shape, random_routing
from moe_cpu.testing import reference
from moe_cpu.weights.formats import FORMATS
from tests.peers import llama_models
from tests.support import FLOAT_TYPES, ROOT
from tests.test_rotation import folding_keys

GGML_TYPES = [name for name in moe_cpu.supported_types() if ggml.has_type(name)]
every_type = pytest.mark.parametrize("type_name", GGML_TYPES)


def quantized_by_ggml(values, type_name):
    format, width = FORMATS[type_name], values.shape[-1]
    packed, importance = np.empty(format.nbytes(values.shape), np.uint8), np.ones(width, np.float32)
    ggml.call(
        "quantize_chunk", format.type_id, values, packed, 0, values.size // width, width, importance
    )
    return Tensor(packed, type_name, values.shape)


@every_type
def test_our_error_is_at_most_1_1_times_llama_cpps(type_name, rng):
    rows = quantized_by_ggml(rng.standard_normal((256, 256), np.float32) / 16, type_name)
    tensors = [rows[rng.integers(0, 256, (4, 256))] for _ in range(3)]
    x, ids, weights = random_routing(rng, 64, Shape(256, 256, 4, 2))
    x[:, ::37] *= 8  # real hidden states have outliers
    experts = Experts(*tensors)
    cases = [
        (
            ggml.GgmlMatmul([rows], 1),
            [x],
            moe_cpu.matmul(rows, x),
            x @ reference.dequantize(rows).T,
        ),
        (
            ggml.GgmlExperts(tensors, 1),
            [x, ids, weights],
            experts(x, ids, weights),
            reference.run_experts(experts, x, ids, weights),
        ),
    ]
    for peer, inputs, ours, exact in cases:
        with contextlib.closing(peer):
            theirs = reference.relative_error(peer(*inputs), exact)
        assert theirs < 0.05  # so llama.cpp reads these bytes as the reference does
        assert reference.relative_error(ours, exact) <= (
            1e-5 if type_name in FLOAT_TYPES else 1.1 * theirs
        )


def test_our_q1_0_is_llama_cpps_and_our_q2_0_is_closer(rng):
    values = rng.standard_normal((64, 256), np.float32)
    theirs = quantized_by_ggml(values, "Q1_0").dequantize()
    assert np.allclose(moe_cpu.quantize(values, "Q1_0").dequantize(), theirs, rtol=1e-3)
    ours = reference.relative_error(moe_cpu.quantize(values, "Q2_0").dequantize(), values)
    assert ours < 0.55 * reference.relative_error(
        quantized_by_ggml(values, "Q2_0").dequantize(), values
    )


# The matrices that end a branch of a block, where a file has them.
LAST_MATRICES = [f"ffn_down_{kind}" for kind in ("exps", "shexp", "chexps")]
LAST_MATRICES += ["ffn_latent_up", "ffn_routed_up"]
# What llama.cpp does to the first sum that takes in all of those, before the block ends.
TRAILING = {"cohere2moe": ("SCALE",), "grovemoe": ("SCALE", "ADD")}


def watched(path, media=False, parts=(), trailing=None):
    model = moe_cpu.load(path)
    block = f"blk.{min(model.layers)}"
    parts = [*parts, *(p for p in LAST_MATRICES if f"{block}.{p}.weight" in model.tensors)]
    trailing = TRAILING.get(model.architecture, ()) if trailing is None else trailing
    watcher = llama_models.Watcher(parts, trailing)
    llama_models.run(path, watcher, media)
    return model, watcher


def tolerance(layer):
    """llama.cpp looks GELU up in a table of float16."""
    return 2e-3 if layer.experts.activation.name == "geglu" else 1e-5


def block_inputs(layer, watcher, index):
    if layer.latent:
        return {"x": watcher.latent_inputs[index]}
    if not layer.router.separate_input:
        return {"x": watcher.router_inputs[index]}
    if layer.router.input_norm:
        return {"x": watcher.inputs[index][0], "router_input": watcher.named[f"attn_out-{index}"]}
    return {"x": watcher.inputs[index][0], "router_input": watcher.router_inputs[index]}


def check_blocks(path, media=False, **options):
    model, watcher = watched(path, media, **options)
    assert sorted(watcher.outputs) == list(model.layers) != []
    token_ids = np.full(llama_models.TOKENS, -1) if media else llama_models.TOKEN_IDS
    for index, y in watcher.outputs.items():
        layer = model.layers[index]
        inputs = block_inputs(layer, watcher, index)
        assert reference.relative_error(layer(**inputs, token_ids=token_ids), y) < tolerance(layer)
        router_input = inputs.get("router_input", inputs["x"])
        routing = reference.route(layer.router, router_input, token_ids)
        exact = reference.run_layer(layer, inputs["x"], *routing, router_input)
        assert reference.relative_error(exact, y) < tolerance(layer)
    return model, watcher


def check_experts(path):
    """With llama.cpp's routing, where the rest of the block is refused."""
    model, watcher = watched(path)
    assert sorted(watcher.routed) == list(model.layers) != []
    for index, (*inputs, y) in watcher.routed.items():
        layer = model.layers[index]
        assert layer.refusal
        assert reference.relative_error(layer.experts(*inputs), y) < tolerance(layer)


@pytest.mark.parametrize("architecture", sorted(llama_models.VERIFIED))
def test_blocks_of_a_tiny_model_give_llama_cpps_output(tmp_path, architecture):
    row = moe_cpu.ARCHITECTURES[ALIASES.get(architecture, architecture)]
    check = check_experts if row.experts_only else check_blocks
    check(llama_models.write_model(tmp_path / "tiny.gguf", architecture))


@pytest.mark.parametrize("architecture", ["kimi-k3", "kimi-k31", "nemotron_h_moe"])
def test_latent_projections_where_they_are_optional(tmp_path, architecture):
    path = llama_models.write_model(tmp_path / "a.gguf", architecture, llama_models.LATENT_EXPERTS)
    model, watcher = check_blocks(path)
    for index, (*inputs, y) in watcher.routed.items():
        assert model.layers[index].latent
        assert reference.relative_error(model.layers[index].experts(*inputs), y) < 1e-5


def test_cohere_without_a_shared_expert_and_grok_with_a_dense_one(tmp_path):
    path = llama_models.write_model(tmp_path / "a.gguf", "cohere2moe", {"expert_shared_count": 0})
    check_blocks(path, trailing=())
    path = llama_models.write_model(tmp_path / "b.gguf", "grok", dense=True)
    model, _ = check_blocks(path, parts=["ffn_down"], trailing=("SCALE",))
    assert model.layers[0].shared


@pytest.mark.parametrize("architecture", ["deepseek4", "deepseek41"])
def test_embeddings_of_other_media_are_routed_with_their_own_bias(tmp_path, architecture):
    model, _ = check_blocks(llama_models.write_model(tmp_path / "a.gguf", architecture), media=True)
    assert model.layers[0].router.media_bias is not None


def test_deepseek41_does_not_normalise_one_weight(tmp_path):
    changes = {"expert_used_count": 1}
    check_blocks(llama_models.write_model(tmp_path / "a.gguf", "deepseek41", changes))


def test_the_recipe_for_gemmas_two_branches_in_models_md(tmp_path):
    model, watcher = watched(llama_models.write_model(tmp_path / "a.gguf", "gemma4"))
    section = (ROOT / "models.md").read_text().partition("### Dense branches")[2]
    names = {"np": np, "moe_cpu": moe_cpu, "model": model, "h": watcher.named["attn_out-3"]}
    exec(section.partition("```python")[2].partition("```")[0], names)
    assert reference.relative_error(names["y"], watcher.named["ffn_moe_combined-3"]) < 2e-3


@pytest.mark.parametrize(
    ("architecture", "block", "has_signs", "pattern", "fused"),
    [
        ("qwen3moe", 32, True, "_exps", False),
        ("qwen35moe", 16, True, "gate_up_exps|(up|down)_shexp", True),
        ("llama", 8, False, "(gate|down)_exps", False),
    ],
)
def test_hadamard_folded_files(tmp_path, rng, architecture, block, has_signs, pattern, fused):
    plain = moe_cpu.load(llama_models.write_model(tmp_path / "a.gguf", architecture, fused=fused))
    names = [name for name in plain.tensors if re.search(rf"({pattern})\.weight", name)]
    keys = folding_keys([*names, "output.weight"], block, has_signs, rng)
    path = tmp_path / "folded.gguf"
    moe_cpu.write_gguf(path, architecture, plain.metadata | keys, plain.tensors)
    model, watcher = check_blocks(path)
    x = watcher.router_inputs[3]
    assert reference.relative_error(plain.layers[3](x), model.layers[3](x)) > 0.5


@pytest.mark.parametrize(
    "architecture",
    ["qwen3moe", "gpt-oss", "deepseek2", "qwen35moe", "gemma4", "hy_v3", "muse-spark"],
)
def test_llama_cpp_runs_a_pruned_model_as_it_runs_the_kept_experts(tmp_path, architecture, rng):
    """Each layer keeps other experts, two from each of the three groups."""
    model = moe_cpu.load(llama_models.write_model(tmp_path / "tiny.gguf", architecture))
    keep = {
        index: np.sort(np.ravel([group * 4 + rng.permutation(4)[:2] for group in range(3)]))
        for index in model.layers
    }
    moe_cpu.prune_experts(model, tmp_path / "pruned.gguf", keep)
    _, watcher = watched(tmp_path / "pruned.gguf")
    assert sorted(watcher.routed) == list(model.layers)
    for index, (x, ids, weights, y) in watcher.routed.items():
        layer = model.layers[index]
        assert reference.relative_error(layer.experts(x, keep[index][ids], weights), y) < tolerance(
            layer
        )
        if layer.router:
            bias, routed_on = layer.router.selection_bias, watcher.router_inputs[index]
            logits = reference.project(layer.router.logits, routed_on.astype(float))[:, keep[index]]
            router = dataclasses.replace(
                layer.router,
                logits=moe_cpu.Projection(layer.router.logits.weight[keep[index]]),
                selection_bias=None if bias is None else np.ravel(bias)[keep[index]],
            )
            their_ids, their_weights = reference.select(router, logits)
            assert (ids == their_ids).all()
            assert np.allclose(weights, their_weights, atol=1e-5)


def test_llama_cpp_gives_a_copy_and_a_model_with_every_expert_kept_the_same_logits(tmp_path):
    model = moe_cpu.load(llama_models.write_model(tmp_path / "tiny.gguf", "gpt-oss"))
    moe_cpu.write_gguf(tmp_path / "copy.gguf", model.architecture, model.metadata, model.tensors)
    moe_cpu.prune_experts(model, tmp_path / "all.gguf", range(12))
    logits = [llama_models.run(tmp_path / f"{name}.gguf") for name in ("tiny", "copy", "all")]
    assert logits[0] == logits[1] == logits[2]


@pytest.mark.parametrize("gating", [None, 1, 3, 4])
def test_the_other_gatings_with_fused_experts_and_no_optional_keys(tmp_path, gating):
    absent = (
        "expert_weights_norm",
        "expert_weights_scale",
        "expert_group_count",
        "expert_group_used_count",
    )
    changes = dict.fromkeys(absent) | {"expert_gating_func": gating}
    llama_models.write_model(tmp_path / "tiny.gguf", "deepseek2", changes, fused=True)
    check_blocks(tmp_path / "tiny.gguf")


# Those that do not load with the tests' keys, or that take experts and never run them.
WITHOUT_EXPERTS = """
    apertus arwkv7 clef clip domynedge eagle3 gemma-embedding2 gemma4-assistant gptj gptneox
    graniteswitch hrm_text lfm3 limite qwen3tts refact rwkv6 rwkv6qwen2 rwkv7 sensenova_u1 spark2_5
    t5 t5encoder vllm-decision2 wavtokenizer-dec
"""


def test_the_table_has_every_moe_architecture_of_llama_cpp(tmp_path):
    """A name that is listed needs a row, or a place in WITHOUT_EXPERTS."""
    names, lacking = llama_models.architecture_names(), []
    assert "qwen3moe" in names
    for name in sorted(names - {*moe_cpu.ARCHITECTURES, *ALIASES, *WITHOUT_EXPERTS.split()}):
        path = tmp_path / f"{name}.gguf"
        moe_cpu.write_gguf(path, name, llama_models.model_keys(name), {})
        tensors = llama_models.tensor_shapes(path)
        if not tensors or any("_exps" in tensor for tensor in tensors):
            lacking.append(name)
    assert lacking == []


def test_models_md_claims_just_these():
    rows = re.findall(
        r"^\| `([\w-]+)` \|.*\|[^|]*llama\.cpp[^|]*\|$", (ROOT / "models.md").read_text(), re.M
    )
    assert sorted(rows) == sorted(set(llama_models.VERIFIED) - set(ALIASES))
