"""Gradients through packed weights, against autograd and finite differences in float64."""

import copy
import dataclasses
import gc

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from moe_cpu import Activation, Experts, MoeLayer, Projection, Router, supported_types
from moe_cpu.integrations.torch import MoeModule, PackedLinear, gradients, matmul
from moe_cpu.layers.routing import GATINGS
from moe_cpu.synthetic import Shape, random_tensor
from moe_cpu.testing import reference
from tests.support import expert_tensors, tokens

SHAPE = Shape(hidden=256, width=256, experts=8, top_k=3)
ACTIVATIONS = [
    *map(Activation, ("swiglu", "geglu", "reglu", "relu2")),
    *(Activation(name, 0.7, 0.9) for name in ("swiglu_clamp_before", "swiglu_clamp_after")),
    Activation("swiglu_oai", 0.7),
    Activation("situ", 0.7, 0.9),
    Activation("situ", 0.7, 0),
]


def make_experts(type="F32", count=SHAPE.experts, has_gate=True, biased=True, **options):
    rng = np.random.default_rng(count)
    gate, up, down = (
        Projection(
            t, rng.normal(size=t.shape[:2]) / 4 if biased else None, rng.uniform(1, 2, count)
        )
        for t in expert_tensors(type, SHAPE._replace(experts=count))
    )
    return Experts(gate if has_gate else None, up, down, **options)


def make_layer(type="F32", **routing):
    logits = Projection(random_tensor("F32", (8, 256), 5), np.linspace(-1, 1, 8))
    gate = random_tensor("F32", (1, 256), 6)
    return MoeLayer(make_experts(type), Router(logits, 3, **routing), make_experts(type, 1), gate)


def assert_slopes_match(ours, exact, *inputs):
    """For a random loss and each input, along random directions."""
    rng = np.random.default_rng(1)
    leaves = [torch.tensor(values, requires_grad=True) for values in inputs]
    y = ours(*leaves)
    loss_weights = rng.normal(size=y.shape)
    found = torch.autograd.grad(y, leaves, torch.from_numpy(loss_weights).float())
    for index, gradient in enumerate(found):
        for direction in rng.normal(size=(2, *gradient.shape)):
            ahead, behind = (
                exact(*(v + step * direction if i == index else v for i, v in enumerate(inputs)))
                for step in (1e-7, -1e-7)
            )
            slope = ((ahead - behind) * loss_weights).sum() / 2e-7
            assert abs((gradient.numpy() * direction).sum() - slope) < 1e-4 * gradient.norm()


@pytest.mark.parametrize(
    "options",
    [
        *({"activation": activation} for activation in ACTIVATIONS),
        {"activation": "relu2", "has_gate": False},
        {"weights_input": True, "biased": False},
    ],
    ids=str,
)
def test_experts_give_the_gradients_of_x_and_of_the_routing_weights(options):
    experts = make_experts(**options)
    module = MoeModule(experts)
    ids = np.array([[0, 7, 3], [3, 3, -1], [-1, -1, -1], [5, 0, 7]])
    assert_slopes_match(
        lambda x, weights: module(x, torch.from_numpy(ids), weights),
        lambda x, weights: reference.run_experts(experts, x, ids, weights),
        tokens(4, 256),
        tokens(4, 3),
    )


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("gating", GATINGS)
def test_a_whole_layers_gradient_runs_through_its_router_and_shared_expert(gating, normalize):
    choice = {"selection_bias": np.linspace(0.1, 0, 8), "groups": 4, "groups_used": 2}
    layer = make_layer(gating=gating, normalize=normalize, scale=2.5, **choice)
    assert_slopes_match(
        MoeModule(layer),
        lambda x: reference.run_layer(layer, x, *reference.route(layer.router, x)),
        tokens(4, 256),
    )


@pytest.mark.parametrize("type", ["Q4_K", "Q6_K", "MXFP4", "Q2_0"])
def test_quantised_weights_give_autograds_gradient_on_their_values(type):
    def floats(projection, expert):
        weight = torch.from_numpy(reference.dequantize(projection.weight[expert]))
        return weight * float(projection.scale[expert])

    experts, x = make_experts(type, biased=False), torch.tensor(tokens(30, 256), requires_grad=True)
    weights, ids = torch.tensor(tokens(30, 8)).softmax(-1).topk(3)
    inputs, grad = (x, weights.requires_grad_()), torch.tensor(tokens(30, 256, 1))
    exact = 0
    for expert in range(8):
        gate, up, down = (floats(projection, expert) for projection in experts.projections)
        hidden = torch.nn.functional.silu(x.double() @ gate.T) * (x.double() @ up.T)
        exact += (weights * (ids == expert)).sum(-1, keepdim=True) * (hidden @ down.T)
    ours = torch.autograd.grad(MoeModule(experts)(x, ids, weights), inputs, grad)
    for found, expected in zip(ours, torch.autograd.grad(exact.float(), inputs, grad), strict=True):
        assert reference.relative_error(found, expected) < 0.02


@pytest.mark.parametrize("type", supported_types())
def test_every_format_dequantises_into_columns(type):
    for rows in (1, 3, 16, 37):
        weight = random_tensor(type, (rows, 512))
        assert np.array_equal(
            gradients.transposed_floats(weight).dequantize(), weight.dequantize().T
        )


def test_matmul_holds_few_rows_in_floats(monkeypatch):
    weight, sizes, transposed = random_tensor("Q4_K", (100, 256)), [], gradients.transposed_floats
    monkeypatch.setattr(gradients, "CHUNK_WEIGHTS", 30 * 256)
    monkeypatch.setattr(
        gradients, "transposed_floats", lambda t: sizes.append(t.shape[0]) or transposed(t)
    )
    x, grad = torch.tensor(tokens(6, 256), requires_grad=True), tokens(6, 100)
    matmul(Projection(weight, np.ones(100), 3.0), x.view(2, 3, -1)).backward(
        torch.from_numpy(grad).view(2, 3, -1)
    )
    assert reference.relative_error(x.grad, 3 * grad @ reference.dequantize(weight)) < 1e-5
    assert sizes == [30, 30, 30, 10]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_result_has_the_same_bits_and_the_graph_outlives_its_module(dtype):
    x = torch.tensor(tokens(6, 256)).view(3, 2, -1).transpose(0, 1).to(dtype).requires_grad_()
    y = MoeModule(make_layer("Q8_0"))(x)
    gc.collect()
    y.sum().backward()
    assert torch.equal(y, MoeModule(make_layer("Q8_0"))(x.detach()))
    assert x.grad.dtype == dtype
    assert x.grad.abs().sum(-1).all()
    MoeModule(make_layer())(x[:, :0]).sum().backward()


def test_a_compiled_graph_has_the_same_gradient():
    model = torch.nn.Sequential(
        PackedLinear(random_tensor("Q8_0", (256, 256))), MoeModule(make_layer())
    )
    x = torch.tensor(tokens(5, 256), requires_grad=True)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    ours, eager = (torch.autograd.grad(run(x).square().sum(), x)[0] for run in (compiled, model))
    assert reference.relative_error(ours, eager) < 1e-5


def test_a_part_that_the_backward_pass_does_not_know_is_refused_by_name(monkeypatch):
    x, layer = torch.ones(1, 256, requires_grad=True), make_layer()
    fields = dataclasses.fields
    extra = copy.copy(fields(Router)[-1])
    extra.name, extra.default = "temperature", 1
    monkeypatch.setattr(dataclasses, "fields", lambda p: fields(p) + (extra,) * (type(p) is Router))
    vars(layer.router)["temperature"] = 1
    MoeModule(layer)(x).sum().backward()
    vars(layer.router)["temperature"] = 2
    with pytest.raises(NotImplementedError, match=r"Router\.temperature"):
        MoeModule(layer)(x)
    assert MoeModule(layer)(x.detach()).isfinite().all()
