"""A torch module runs every part of a layer, and has its gradient or refuses it by name."""

import copy

import pytest

pytest.importorskip("torch")

import torch

from moe_cpu.integrations.torch import MoeModule
from moe_cpu.testing import reference
from tests.support import same_bits, tokens
from tests.test_parts import PARTS, inputs_for, layer_with


def as_tensors(inputs):
    return {keyword: torch.from_numpy(array) for keyword, array in inputs.items()}


def test_a_module_passes_the_further_inputs_on():
    layer = layer_with(PARTS)
    inputs, module = inputs_for(layer, 6), MoeModule(layer)
    tensors, compiled = as_tensors(inputs), torch.compile(module, fullgraph=True, backend="eager")
    for y in (module(**tensors), module.submit(**tensors).result(), compiled(**tensors)):
        assert same_bits(y.numpy(), layer(**inputs))
    assert same_bits(module.route(**tensors)[1].numpy(), layer.route(**inputs)[1])
    with pytest.raises(ValueError, match="needs router_input"):
        module(tensors["x"])


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("router_input", "Router.input_norm"),
        ("latent", "MoeLayer.latent"),
        ("output_norm", "Experts.output_norm"),
        ("grouped", "MoeLayer.grouped"),
        ("scale", "MoeLayer.scale"),
    ],
)
def test_a_part_without_a_gradient_is_named(part, name):
    layer = layer_with((part,))
    tensors = as_tensors(inputs_for(layer, 2))
    tensors["x"].requires_grad_()
    with pytest.raises(NotImplementedError, match=name):
        MoeModule(layer)(**tensors)


@pytest.mark.parametrize("keyword", ["x", "router_input"])
def test_gradients_agree_with_differences_in_float64(keyword):
    layer = layer_with(("router_input", "token_ids", "rotation"))
    layer = copy.replace(layer, router=copy.replace(layer.router, input_norm=None))
    inputs, probe, direction = inputs_for(layer, 6), tokens(6, seed=2), tokens(6, seed=3)

    def loss(step):
        moved = inputs | {keyword: inputs[keyword] + step * direction.astype(float)}
        routing = reference.route(layer.router, moved["router_input"], moved["token_ids"])
        return (reference.run_layer(layer, moved["x"], *routing) * probe).sum()

    tensors = as_tensors(inputs)
    tensors[keyword].requires_grad_()
    MoeModule(layer)(**tensors).backward(torch.from_numpy(probe))
    slope = (tensors[keyword].grad.numpy() * direction).sum()
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-3)
