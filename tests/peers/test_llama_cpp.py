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


def watched(path, **options):
    model = moe_cpu.load(path, **options)
    watcher = llama_models.Watcher(any("shexp" in name for name in model.tensors))
    llama_models.run(path, watcher)
    return model, watcher


def tolerance(layer):
    """llama.cpp looks GELU up in a table of float16."""
    return 2e-3 if layer.experts.activation.name == "geglu" else 1e-5


def check_blocks(path):
    model, watcher = watched(path)
    assert sorted(watcher.whole) == list(model.layers) != []
    for index, (x, y) in watcher.whole.items():
        layer = model.layers[index]
        assert reference.relative_error(layer(x), y) < tolerance(layer)


def check_experts(path):
    """With llama.cpp's routing, where the rest of the block is refused."""
    model, watcher = watched(path)
    assert sorted(watcher.routed) == list(model.layers) != []
    for index, (*inputs, y) in watcher.routed.items():
        layer = model.layers[index]
        assert layer.refusal
        assert reference.relative_error(layer.experts(*inputs), y) < tolerance(layer)


@pytest.mark.parametrize("architecture", sorted(set(llama_models.VERIFIED) - {"muse-spark"}))
def test_blocks_of_a_tiny_model_give_llama_cpps_output(tmp_path, architecture):
    row = moe_cpu.ARCHITECTURES[ALIASES.get(architecture, architecture)]
    check = check_experts if row.experts_only else check_blocks
    check(llama_models.write_model(tmp_path / "tiny.gguf", architecture))


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("cohere2moe", {"expert_shared_count": 1}),
        ("kimi-k3", llama_models.LATENT_EXPERTS),
        ("kimi-k31", llama_models.LATENT_EXPERTS),
        ("nemotron_h_moe", llama_models.LATENT_EXPERTS),
    ],
)
def test_the_experts_of_a_block_with_further_parts(tmp_path, architecture, changes):
    check_experts(llama_models.write_model(tmp_path / "tiny.gguf", architecture, changes))


def test_experts_whose_outputs_are_normalised_run_only_when_the_caller_takes_that_on(tmp_path):
    path = llama_models.write_model(tmp_path / "tiny.gguf", "muse-spark")
    with pytest.raises(moe_cpu.ModelError, match="ffn_post_exp_norm"):
        moe_cpu.load(path).layers[0]
    norm = "ffn_post_exp_norm.weight"
    row = dataclasses.replace(moe_cpu.ARCHITECTURES["muse-spark"], outside=(norm,))
    model, watcher = watched(path, architecture=row)
    x, ids, weights, expected = watcher.routed[0]
    each = np.stack(
        [model.layers[0].experts(x, slot[:, None], np.ones((len(x), 1))) for slot in ids.T], axis=1
    )
    each *= model.tensors[f"blk.0.{norm}"].dequantize()
    each /= np.sqrt(np.square(each).mean(axis=-1, keepdims=True) + 1e-5)
    assert reference.relative_error((each * weights[..., None]).sum(axis=1), expected) < 1e-5


@pytest.mark.parametrize(
    "architecture", ["qwen3moe", "gpt-oss", "deepseek2", "qwen35moe", "gemma4", "hy_v3"]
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
            bias = layer.router.selection_bias
            logits = reference.project(layer.router.logits, x.astype(np.float64))[:, keep[index]]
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
