import numpy as np
import pytest

import moe_cpu
from moe_cpu import Experts, MoeLayer, Projection, Router
from moe_cpu.layers.routing import GATINGS
from moe_cpu.synthetic import Shape, random_tensor
from moe_cpu.testing import reference
from tests.support import expert_tensors, same_bits, tokens

SHAPE = Shape(64, 32, 60, 5)


def make_layer(router, pool=None):
    shape = SHAPE._replace(experts=router.logits.weight.shape[0])
    shared = [tensor[0] for tensor in expert_tensors("F16", Shape(64, 80, 1, 1))]
    return MoeLayer(
        Experts(*expert_tensors("F32", shape), pool=pool),
        router,
        Experts(*shared, pool=pool),
        Projection(random_tensor("F32", (1, 64))),
    )


def layer_with_logits(logits, top_k, **settings):
    zeros = moe_cpu.quantize(np.zeros((len(logits), 64)), "F32")
    return make_layer(Router(Projection(zeros, bias=logits), top_k, **settings))


@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize("biased", [False, True])
def test_routing_and_the_whole_layer_match_float64_everywhere(gating, groups, biased, pools, rng):
    logits = Projection(
        random_tensor("BF16", (60, 64)), rng.standard_normal(60) if biased else None
    )
    selection_bias = rng.standard_normal(60) / 20 if biased else None
    router = Router(logits, 5, gating, biased, 2.5, selection_bias, groups=groups, groups_used=2)
    layer, x = make_layer(router), 2 * tokens(70, 64)
    (ids, weights), y = layer.route(x), layer(x)
    expected_ids, expected_weights = reference.route(router, x)
    assert np.array_equal(ids, expected_ids)
    assert np.allclose(weights, expected_weights, rtol=2e-5, atol=0)
    assert reference.relative_error(y, reference.run_layer(layer, x, ids, weights)) < 1e-5
    for pool in pools:
        other = make_layer(router, pool)
        for part in (np.s_[0], np.s_[3:5], np.s_[:]):
            assert same_bits(other.route(x[part])[1], weights[part])
            assert same_bits(other(x[part]), y[part])


@pytest.mark.parametrize("gating", GATINGS)
def test_ties_go_to_the_lowest_id(gating):
    layer = layer_with_logits([0, 1, 0, 1, 1, 0, 1, 2], 6, gating=gating)
    assert layer.route(np.zeros(64))[0].tolist() == [7, 1, 3, 4, 6, 0]
    grouped = layer_with_logits([1] * 8, 3, gating=gating, groups=4, groups_used=2)
    assert grouped.route(np.zeros(64))[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("experts", [63, 64, 100, 512])
@pytest.mark.parametrize("top_k", [1, 10, 32, 33, 60])
def test_many_experts_are_ranked_like_a_stable_sort(experts, top_k, rng):
    ramp = np.arange(experts)
    for logits in (ramp, -ramp, ramp % 32, 0 * ramp, rng.integers(9, size=experts), np.sin(ramp)):
        layer = layer_with_logits(logits, top_k, selects_on_logits=True)
        expected = np.argsort(-logits, kind="stable")[:top_k]
        assert np.array_equal(layer.route(np.zeros(64))[0], expected)


@pytest.mark.parametrize("poisoned", [0, 40, 99])
def test_one_nan_among_many_logits_gives_nan_weights(poisoned):
    rows = np.sin(np.arange(6400, dtype=np.float32)).reshape(100, 64)
    rows[poisoned, 7] = np.nan
    router = Router(moe_cpu.Tensor(rows, "F32", rows.shape), 3, gating="sigmoid")
    ids, weights = make_layer(router).route(np.ones(64))
    assert ids.tolist() == [0, 1, 2]
    assert np.isnan(weights).all()


def test_the_selection_bias_and_groups_choose_but_do_not_weigh():
    settings = {"gating": "sigmoid", "normalize": False, "groups": 2, "groups_used": 1}
    layer = layer_with_logits([3, -9, 0, 0], 2, selection_bias=[0, 0, 0, 0.2], **settings)
    ids, weights = layer.route(np.zeros(64))
    assert (ids.tolist(), weights.tolist()) == ([3, 2], [0.5, 0.5])


def test_groups_used_means_nothing_without_groups():
    layer = layer_with_logits([0, 2, 1], 2, groups_used=2**32 - 1)
    assert layer.route(np.zeros(64))[0].tolist() == [1, 2]


def test_a_tiny_sum_of_weights_is_floored():
    weights = layer_with_logits([-20, -20], 2, gating="sigmoid").route(np.zeros(64))[1]
    assert weights == pytest.approx(np.exp(-20) * 2**14, rel=1e-5)


@pytest.mark.parametrize("gating", GATINGS)
def test_extreme_logits_give_finite_weights(gating):
    layer = layer_with_logits([-1e30, 80, -200, 1e4, 0], 3, gating=gating, selects_on_logits=True)
    ids, weights = layer.route(np.zeros(64))
    assert ids.tolist() == [3, 1, 4]
    assert weights == pytest.approx(
        reference.route(layer.router, np.zeros((1, 64)))[1][0], rel=1e-5
    )


@pytest.mark.parametrize("gating", GATINGS)
@pytest.mark.parametrize("groups", [1, 6])
def test_a_nan_token_gets_valid_ids_and_a_nan_output(gating, groups):
    logits = Projection(random_tensor("F32", (60, 64)))
    layer, x = make_layer(Router(logits, 5, gating, groups=groups, groups_used=2)), tokens(3, 64)
    expected = layer(x)
    x[1, 0], expected[1] = np.inf, np.nan
    assert same_bits(layer(x), expected)
    assert layer.route(x)[0][1].tolist() == [0, 1, 2, 3, 4]


def test_a_layer_without_a_shared_expert_is_its_routed_experts():
    router = Router(Projection(random_tensor("Q8_0", (60, 64))), 5)
    layer = MoeLayer(Experts(*expert_tensors("Q4_0", SHAPE)), router)
    x = tokens(3000, 64).reshape(2, 1500, 64)
    assert same_bits(layer(x), layer.experts(x, *layer.route(x)))
    assert same_bits(layer.submit(x).result(), layer(x))
    assert [a.shape for a in (layer(x[:0]), *layer.route(x[:0]))] == [
        (0, 1500, n) for n in (64, 5, 5)
    ]


def test_the_shared_expert_runs_in_the_same_job():
    with moe_cpu.ExpertPool() as pool:
        layer = make_layer(Router(Projection(random_tensor("F32", (60, 64))), 5), pool)
        layer(tokens(1, 64))
        stats = pool.stats()
    assert stats["windows"] == 1
    assert stats["bytes_read"] == layer.experts.nbytes // 12 + layer.shared.nbytes + 4 * 61 * 64


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 0}, {"top_k": 61}, {"groups": 7}, {"groups": 60}, {"groups": 30, "groups_used": 2}],
)
def test_impossible_routers_are_refused(settings):
    with pytest.raises(ValueError, match="cannot"):
        Router(Projection(random_tensor("F32", (60, 64))), **{"top_k": 5} | settings)
