"""Matmul nodes and experts blocks, against float64 and ggml. test_builds.py runs this."""

import numpy as np
import pytest

import moe_cpu
from moe_cpu import Activation, Experts, Projection
from moe_cpu.synthetic import Shape, random_routing, random_tensor
from moe_cpu.testing import reference
from moe_cpu.testing.reference import relative_error
from tests.backend.graphs import OURS, STOCK, Graph, has_type
from tests.support import expert_tensors, same_bits

TYPES = [name for name in moe_cpu.supported_types() if has_type(name)]


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def check(graph, node, exact, ours=None):
    """As accurate as ggml, on any threads. `ours` has the bits that our engine must give."""
    (stock,), *results = (graph.compute([node], backend) for backend in (STOCK, *OURS.values()))
    bound = max(1.1 * relative_error(stock, exact.ravel()), 1e-6)
    assert bound < 0.05
    for (result,) in results:
        assert relative_error(result, exact.ravel()) <= bound
        assert same_bits(result, stock if ours is None else ours.ravel())


@pytest.mark.parametrize("type_name", TYPES)
def test_every_type(type_name, rng):
    for tokens in (7, 70):
        graph, weights, x = Graph(), random_tensor(type_name, (83, 768)), floats(rng, tokens, 768)
        node = graph.mul_mat(graph.weight(weights), graph.input(x))
        check(graph, node, x @ weights.dequantize().astype(float).T, moe_cpu.matmul(weights, x))


@pytest.mark.parametrize("type_name", ["F16", "F32", "Q4_K"])
@pytest.mark.parametrize(
    ("matrices", "batches", "axes"),
    [
        ((1, 1), (2, 3), (0, 1, 2, 3)),
        ((1, 1), (1, 3), (0, 2, 1, 3)),
        ((1, 3), (1, 3), (0, 2, 1, 3)),  # as in latent attention
        ((1, 2), (1, 6), (0, 1, 2, 3)),
        ((2, 3), (2, 6), (0, 1, 2, 3)),
        ((2, 1), (4, 3), (0, 1, 2, 3)),
    ],
)
@pytest.mark.parametrize(("rows", "tokens"), [(1, 60), (35, 1), (17, 9)])
def test_batches_and_permuted_inputs(type_name, matrices, batches, axes, rows, tokens, rng):
    width = 512 if type_name == "Q4_K" else 77
    graph, weights = Graph(), random_tensor(type_name, (*matrices, rows, width))
    x = floats(rng, *batches, tokens, width)
    stored = x.swapaxes(1, 2) if axes[1] == 2 else x
    node = graph.mul_mat(graph.weight(weights), graph.permute(graph.input(stored), *axes))
    ours, exact = np.empty((2, *batches, tokens, rows))
    for index in np.ndindex(batches):
        matrix = weights[tuple(np.multiply(index, matrices) // batches)]
        ours[index] = moe_cpu.matmul(matrix, x[index])
        exact[index] = x[index] @ matrix.dequantize().astype(float).T
    check(graph, node, exact, ours.astype(np.float32))


def test_views_of_weights_and_of_inputs(rng):
    graph, weights, x = Graph(), random_tensor("Q8_0", (50, 320)), floats(rng, 9, 300)
    some_weights = graph.view_2d(graph.weight(weights), 256, 40, 340, 3 * 340 + 34)
    node = graph.mul_mat(some_weights, graph.view_2d(graph.input(x), 256, 8, 1200, 1200 + 4))
    inner = moe_cpu.Tensor(weights.packed[3:43, 34:306], "Q8_0", (40, 256))
    x = x[1:, 1:257]
    check(graph, node, x @ inner.dequantize().astype(float).T, moe_cpu.matmul(inner, x))


def test_other_forms_are_left_to_ggml(rng):
    weights, x = random_tensor("F16", (1, 2, 20, 64)), floats(rng, 2, 2, 5, 64)
    exact = x @ weights.dequantize().astype(float).swapaxes(2, 3)
    graph = Graph()  # whose matrices take alternating runs of rows
    check(graph, graph.mul_mat(graph.weight(weights), graph.input(x)), exact)
    graph = Graph()
    check(graph, graph.mul_mat(graph.weight(weights), graph.input(x[0].astype("f2"))), exact[0])
    graph = Graph()  # whose first operand is no weight
    check(graph, graph.mul_mat(graph.input(weights.packed.view("f2")), graph.input(x[0])), exact[0])


def test_many_matmuls_of_one_input(rng):
    graph, x = Graph(), floats(rng, 3, 256)
    weights = [random_tensor(TYPES[3 * i % len(TYPES)], (5 + 9 * i, 256)) for i in range(11)]
    source = graph.input(x)
    results = graph.compute([graph.mul_mat(graph.weight(w), source) for w in weights], OURS[3])
    assert all(
        same_bits(y, moe_cpu.matmul(w, x).ravel()) for y, w in zip(results, weights, strict=True)
    )


def routing_nodes(graph, ids):
    """ggml's top-k gives a view of each token's sorted experts."""
    padded = np.pad(ids, ((0, 0), (0, 3))).astype(np.int32)
    return graph.view_2d(graph.input(padded), ids.shape[1], len(ids), padded.strides[0], 0)


@pytest.mark.parametrize("type_name", ["BF16", "Q4_0", "IQ2_XXS"])
@pytest.mark.parametrize(
    ("tokens", "slots", "rows"), [(1, 4, 1), (5, 4, 2), (130, 3, 3), (9, 1, 1)]
)
def test_products_by_expert(type_name, tokens, slots, rows, rng):
    graph, weights = Graph(), random_tensor(type_name, (5, 45, 256))
    x, ids = floats(rng, tokens, rows, 256), random_routing(rng, tokens, Shape(1, 1, 5, slots))[1]
    node = graph.mul_mat_id(graph.weight(weights), graph.input(x), routing_nodes(graph, ids))
    x = x[:, np.arange(slots) % rows]
    exact = np.einsum("tsw,tsrw->tsr", x, weights.dequantize().astype(float)[ids])
    ours = [moe_cpu.matmul(weights[ids[slot]], x[slot]) for slot in np.ndindex(ids.shape)]
    check(graph, node, exact, np.array(ours))


def test_a_skipped_slot_gives_zeros_and_a_bad_id_fails_the_graph(rng):
    weights, x = random_tensor("Q4_0", (5, 45, 64)), floats(rng, 2, 1, 64)
    for last, status in ((-1, 0), (5, -1)):
        graph, ids = Graph(), np.array([[1, 2], [0, last]])
        node = graph.mul_mat_id(graph.weight(weights), graph.input(x), routing_nodes(graph, ids))
        (y,) = graph.compute([node], OURS[3])
        assert graph.status == status
        assert status or (y[:135].all() and not y[135:].any())


def experts_block(graph, experts, activate, x, ids, weights, fused=False):
    """The nodes of llama.cpp's build_moe_ffn. Returns the result and the activation."""
    tokens, slots = ids.shape
    chosen, routing = routing_nodes(graph, ids), graph.input(weights[..., None])

    def project(projection, source):
        node = graph.mul_mat_id(graph.weight(projection.weight), source, chosen)
        if projection.scale is not None:
            scales = graph.weight(moe_cpu.quantize(projection.scale, "F32"))
            scales = graph.reshape_3d(scales, 1, experts.count, 1)
            scales = graph.repeat_4d(scales, 1, experts.count, tokens, 1)
            node = graph.mul(node, graph.get_rows(scales, chosen))
        if projection.bias is None:
            return node
        return graph.add_id(node, graph.weight(moe_cpu.quantize(projection.bias, "F32")), chosen)

    source = graph.scale(graph.input(x[:, None]), 1.0)  # whose memory the allocator will reuse
    graph.order = [source]
    if fused:
        both, width = project(fused, source), experts.width
        strides = 8 * width, 8 * width * slots
        halves = [graph.view_3d(both, width, slots, tokens, *strides, at) for at in (0, 4 * width)]
    else:
        halves = [project(projection, source) for projection in experts.projections[:-1]]
    activation = activate(graph, *halves)
    weighted = graph.mul(project(experts.down, activation), routing)
    size = 4 * experts.hidden
    first, *rest = (
        graph.view_2d(weighted, experts.hidden, tokens, slots * size, slot * size)
        for slot in range(slots)
    )
    total = first if rest else graph.cont(first)
    for view in rest:
        total = graph.add(total, view)
    return total, activation


ACTIVATIONS = {
    Activation("swiglu"): lambda g, gate, up: g.swiglu_split(gate, up),
    Activation("geglu"): lambda g, gate, up: g.geglu_split(gate, up),
    Activation("reglu"): lambda g, gate, up: g.reglu_split(gate, up),
    Activation("swiglu_oai", 0.9): lambda g, gate, up: g.swiglu_oai(gate, up, 1.702, 0.9),
    Activation("relu2"): lambda g, up: g.sqr(g.relu(up)),
}
if has_type("Q2_0"):
    ACTIVATIONS[Activation("swiglu_clamp_before", 0.5)] = lambda g, *both: g.swiglu_clamp(
        *both, 0.5
    )


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.name)
@pytest.mark.parametrize("form", ["plain", "biases and scales", "fused"])
@pytest.mark.parametrize(("tokens", "slots"), [(3, 3), (40, 1), (90, 4)])
def test_a_block_of_experts_runs_as_one_plan(activation, form, tokens, slots, rng):
    shape, has_gate = Shape(256, 96, 6, slots), activation.name != "relu2"
    tensors = [
        *expert_tensors(("Q4_K", "Q4_K", "Q5_0"), shape),
        random_tensor("Q4_K", (6, 192, 256)),
    ]
    gate, up, down, both = (
        Projection(t, floats(rng, *t.shape[:2]), 1 + rng.random(6))
        if form != "plain"
        else Projection(t)
        for t in tensors
    )
    fused = form == "fused" and has_gate and both
    gate, up = both.halves() if fused else (gate if has_gate else None, up)
    graph, inputs = Graph(), random_routing(rng, tokens, shape)
    experts = Experts(gate, up, down, activation=activation)
    node, _ = experts_block(graph, experts, ACTIVATIONS[activation], *inputs, fused)
    check(graph, node, reference.run_experts(experts, *inputs), experts(*inputs))


@pytest.mark.parametrize("reader", ["the caller", "a later node", "an unknown activation"])
def test_a_block_is_not_fused_where_that_would_change_something(reader, rng):
    shape, graph = Shape(64, 32, 6, 3), Graph()
    experts, inputs = Experts(*expert_tensors("F32", shape)), random_routing(rng, 9, shape)
    activate = ACTIVATIONS[Activation()]
    if reader == "an unknown activation":
        activate = lambda g, gate, up: g.swiglu_oai(gate, up, 1.1, 7.0)  # noqa: E731
    total, activation = experts_block(graph, experts, activate, *inputs)
    others = {"the caller": [activation], "a later node": [graph.sqr(activation)]}.get(reader, [])
    results = graph.compute([total, *others], OURS[3])
    for ours, stock in zip(results, graph.compute([total, *others], STOCK), strict=True):
        assert relative_error(ours, stock) < 1e-5
