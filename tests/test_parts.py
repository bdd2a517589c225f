"""The further parts of a layer, alone and all together. tests/peers checks them with llama.cpp."""

import copy
import json
import pickle

import numpy as np
import pytest

import moe_cpu
from moe_cpu import Experts, GroupedExperts, Latent, ModelError, MoeLayer, RmsNorm, Router
from moe_cpu.cli import main
from moe_cpu.synthetic import Shape, random_tensor
from moe_cpu.testing import reference
from tests.support import (
    SMALL,
    block,
    expert_tensors,
    keys,
    same_bits,
    shared_expert,
    tokens,
    write,
)

PARTS = ("router_input", "token_ids", "latent", "output_norm", "grouped", "rotation", "scale")
every_part = pytest.mark.parametrize(
    "parts", [(part,) for part in PARTS] + [PARTS, ("latent", "grouped")], ids="+".join
)
VOCABULARY = 50


def layer_with(parts, type_name="F32", pool=None):
    rng = np.random.default_rng(1)
    hidden, inner = SMALL.hidden, 96 if "latent" in parts else SMALL.hidden
    rotations = {n: moe_cpu.Rotation(32, rng.choice([-1, 1], n)) for n in (64, 96, 128)}

    def folded(t):
        rotation = rotations[t.shape[-1]] if "rotation" in parts else None
        return moe_cpu.Tensor(t.packed, t.type, t.shape, rotation=rotation)

    def experts(size, count, **options):
        tensors = expert_tensors(type_name, Shape(size, 64, count, 1))
        return Experts(*map(folded, tensors), pool=pool, **options)

    def norm(size, **options):
        return RmsNorm(rng.uniform(0.5, 2, size), **options)

    routing, around = {"selection_bias": rng.standard_normal(8) / 8}, {}
    if "router_input" in parts:
        routing |= {"separate_input": "the residual", "input_norm": norm(hidden)}
    if "token_ids" in parts:
        table = rng.integers(0, 8, (VOCABULARY, 3))
        routing |= {"token_table": table, "media_bias": rng.standard_normal(8)}
    if "latent" in parts:
        down, up = (random_tensor(type_name, (inner, hidden)[::way]) for way in (1, -1))
        norms = [] if parts[-1] == "grouped" else [norm(inner), norm(inner)]
        around["latent"] = Latent(folded(down), folded(up), *norms)
    if "grouped" in parts:
        around["grouped"] = GroupedExperts(experts(inner, 2), 4.0)
    output_norm = norm(inner, weight_first=True) if "output_norm" in parts else None
    return MoeLayer(
        experts(inner, 8, output_norm=output_norm),
        Router(random_tensor("F32", (8, hidden)), 3, "sigmoid", **routing),
        experts(hidden, 1),
        random_tensor("F16", (1, hidden)),
        scale=0.7 if "scale" in parts else 1,
        **around,
    )


def inputs_for(layer, count):
    token_ids = np.arange(count) * 7 % (VOCABULARY + 1) - 1
    extra = {"router_input": tokens(count, seed=1), "token_ids": token_ids}
    return {"x": tokens(count)} | {keyword: extra[keyword] for keyword in layer.needs}


def picked(inputs, index):
    return {keyword: array[index] for keyword, array in inputs.items()}


@every_part
def test_a_layer_agrees_with_float64_in_every_way_of_calling(parts):
    layer = layer_with(parts)
    inputs = inputs_for(layer, 12)
    x, router_input = inputs["x"], inputs.get("router_input")
    ids, weights = reference.route(
        layer.router, inputs.get("router_input", x), inputs.get("token_ids")
    )
    y, routing = layer(**inputs), layer.route(**inputs)
    assert (routing[0] == ids).all()
    assert reference.relative_error(routing[1], weights) < 1e-6
    assert (
        reference.relative_error(y, reference.run_layer(layer, x, ids, weights, router_input))
        < 1e-5
    )
    assert same_bits(layer(x, *routing, router_input=router_input), y)
    assert same_bits(pickle.loads(pickle.dumps(layer)).submit(**inputs).result(), y)
    futures = [layer.submit(**picked(inputs, token)) for token in range(12)]
    assert same_bits(np.stack([future.result() for future in futures]), y)
    square = np.arange(12).reshape(3, 4)
    assert same_bits(layer(**picked(inputs, square)), y[square])
    assert layer(**picked(inputs, slice(0))).shape == (0, SMALL.hidden)
    assert same_bits(layer(**inputs, out=inputs.get("router_input", x)), y)


@every_part
def test_a_token_has_the_same_bits_on_every_pool_and_in_any_batch(parts, pools):
    layer = layer_with(parts, "Q4_0")
    inputs = inputs_for(layer, 2500)  # several windows
    y = layer(**inputs)
    for pool in pools:
        other = layer_with(parts, "Q4_0", pool)
        for some in (slice(1), slice(1990, 1992), slice(2430, None)):
            assert same_bits(other(**picked(inputs, some)), y[some])


@every_part
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_token_alone(parts, bad):
    layer = layer_with(parts, "Q8_0")
    y = layer(**inputs_for(layer, 5))
    y[2] = np.nan
    for keyword in {"x", *layer.needs} - {"token_ids"}:
        inputs = inputs_for(layer, 5)
        inputs[keyword][2, 77] = bad
        assert same_bits(layer(**inputs), y)


def test_skipped_slots_and_another_top_k_reach_the_grouped_experts(rng):
    layer, x = layer_with(PARTS[2:]), tokens()
    for top_k in (1, 5):
        ids, weights = rng.integers(-1, 8, (5, top_k)), rng.random((5, top_k))
        exact = reference.run_layer(layer, x, ids, weights)
        assert reference.relative_error(layer(x, ids, weights), exact) < 1e-5


def test_the_stats_count_only_the_routed_experts():
    with moe_cpu.ExpertPool(1) as pool:
        layer = layer_with(("grouped",), pool=pool)
        layer(tokens())
        counted = pool.stats()["tokens_per_expert"]
        assert counted == np.bincount(layer.route(tokens())[0].ravel(), minlength=8).tolist()


def test_any_layer_takes_both_keywords():
    layer, x, other = layer_with(()), tokens(), tokens(seed=1)
    assert same_bits(layer(x, token_ids=[0, 1, -1, 10**6, 4]), layer(x))
    assert same_bits(layer(x, router_input=other), layer(x, *layer.route(other)))


@pytest.mark.parametrize("keyword", ["router_input", "token_ids"])
def test_a_missing_argument_is_named(keyword):
    layer = layer_with(PARTS[:2])
    inputs = inputs_for(layer, 3)
    routing = layer.route(**inputs)
    del inputs[keyword]
    for call in (layer, layer.submit, layer.route):
        with pytest.raises(ModelError, match=f"needs {keyword}"):
            call(**inputs)
    with pytest.raises(ModelError, match=f"needs {keyword}"):
        layer_with((keyword,))(inputs["x"])
    assert np.isfinite(layer(inputs["x"], *routing)).all()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"token_ids": [0, VOCABULARY]}, "from 0 to 49"),
        ({"token_ids": [0, -2]}, "from 0 to 49"),
        ({"token_ids": [0, 2**32]}, "from 0 to 49"),
        ({"token_ids": [0.5, 1]}, "whole numbers"),
        ({"token_ids": [True, False]}, "whole numbers"),
        ({"token_ids": [[0, 1]]}, r"shape \(2,\)"),
        ({"router_input": tokens(3)}, "shape of x"),
        ({"router_input": tokens(2, 64)}, "router_input must have shape"),
    ],
)
def test_a_bad_argument_is_refused(changes, cause):
    layer = layer_with(PARTS[:2])
    with pytest.raises((ValueError, TypeError), match=cause):
        layer(**inputs_for(layer, 2) | changes)


def test_parts_that_do_not_fit_are_refused():
    layer, wrong = layer_with(PARTS), RmsNorm(np.ones(5))
    for part, changes, cause in [
        (layer, {"latent": None}, "must have shape"),
        (layer, {"router": None}, "take their weights from a router"),
        (layer, {"scale": np.inf}, "finite"),
        (layer, {"grouped": GroupedExperts(layer.shared)}, "each equal group"),
        (layer.latent, {"up": layer.latent.down}, r"\(hidden, latent\)"),
        (layer.latent, {"output_norm": wrong}, "96 weights"),
        (layer.experts, {"output_norm": wrong}, "96 weights"),
        (layer.router, {"input_norm": wrong}, "128 weights"),
        (layer.router, {"top_k": 2}, r"\(vocabulary, 2\)"),
        (layer.router, {"token_table": [[0, 1, 8]]}, "from 0 to 7"),
        (layer.router, {"token_table": [[0, 1, -1]]}, "from 0 to 7"),
        (wrong, {"epsilon": 0}, "positive"),
    ]:
        with pytest.raises(ValueError, match=cause):
            copy.replace(part, **changes)


def stored(**shapes):
    """`a__bias=(3,)` is the tensor blk.0.a.bias. Those without a suffix are weights."""
    names = {stem: stem.replace("__", ".") + ".weight" * ("__" not in stem) for stem in shapes}
    return {f"blk.0.{names[stem]}": random_tensor("F32", shapes[stem]) for stem in shapes}


def model_file(folder, architecture):
    values = {"attention.layer_norm_rms_epsilon": 1e-6, "post_norm_epsilon": 1e-6}
    values |= {"expert_gating_func": 4, "experts_per_group": 2, "expert_group_scale": 0.5}
    table = np.random.default_rng(0).integers(0, 8, (VOCABULARY, 2), np.int32)
    tensors = {
        "gemma4": stored(ffn_gate_inp__scale=(128,)),
        "deepseek4": shared_expert()
        | stored(exp_probs_b_vl__bias=(8,))
        | {"blk.0.ffn_gate_tid2eid.weight": moe_cpu.Tensor(table, "F32", table.shape)},
        "grovemoe": stored(
            ffn_gate_chexps=(4, 32, 128), ffn_up_chexps=(4, 32, 128), ffn_down_chexps=(4, 128, 32)
        ),
        "muse-spark": stored(
            ffn_gate_inp=(8, 192),
            exp_probs_b__bias=(8,),
            ffn_latent_down=(128, 192),
            ffn_latent_up=(192, 128),
            ffn_pre_exp_norm=(128,),
            ffn_post_exp_norm=(128,),
        ),
    }[architecture]
    path = write(folder / "model.gguf", keys(architecture, **values), block() | tensors)
    as_f32, as_i32 = (np.array([VOCABULARY, 0, id], "<u4").tobytes() for id in (0, 26))
    path.write_bytes(path.read_bytes().replace(as_f32, as_i32, architecture == "deepseek4"))
    return path


@pytest.mark.parametrize("architecture", ["gemma4", "deepseek4", "grovemoe", "muse-spark"])
def test_run_and_verify_take_the_whole_layer(tmp_path, capsys, monkeypatch, architecture):
    monkeypatch.setattr("moe_cpu.cli.run.SECONDS_PER_FIGURE", 0)
    path = str(model_file(tmp_path, architecture))
    assert main(["run", path, "--tokens", "4", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert not report["random_routing"]
    assert 0 < report["relative_error"] < 0.03
    assert main(["verify", path]) == 0


@pytest.mark.parametrize("architecture", ["gemma4", "deepseek4"])
def test_run_asks_for_the_further_input_and_takes_it(tmp_path, capsys, architecture):
    path = model_file(tmp_path, architecture)
    layer = moe_cpu.load(path).layers[0]
    inputs = picked(inputs_for(layer, 6), np.arange(6).reshape(2, 3))
    for keyword, array in inputs.items():
        np.save(tmp_path / f"{keyword}.npy", array)
    (keyword,) = layer.needs
    option = "--" + keyword.replace("_", "-")
    command = ["run", path, "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy"]
    assert main(list(map(str, command))) == 1
    assert option in capsys.readouterr().err
    assert main(list(map(str, [*command, option, tmp_path / f"{keyword}.npy"]))) == 0
    assert same_bits(np.load(tmp_path / "y.npy"), layer(**inputs))


def test_pruning_keeps_a_latent_layer_whole_and_refuses_grouped_experts(tmp_path):
    model = moe_cpu.load(model_file(tmp_path / "a", "muse-spark"))
    moe_cpu.prune_experts(model, tmp_path / "pruned.gguf", [2, 5])
    layer, x = moe_cpu.load(tmp_path / "pruned.gguf").layers[0], tokens(5, 192)
    ids, weights = layer.route(x)
    assert same_bits(layer(x), model.layers[0](x, np.array([2, 5])[ids], weights))
    with pytest.raises(ModelError, match="chexps"):
        moe_cpu.prune_experts(
            moe_cpu.load(model_file(tmp_path / "b", "grovemoe")), tmp_path / "no.gguf", [0, 1]
        )
