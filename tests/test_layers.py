"""What layers promise as objects, and how they treat doubtful arguments."""

import copy
import dataclasses
import os
import pickle
import platform

import numpy as np
import pytest

import moe_cpu
from moe_cpu import Activation, Experts, Matmul, ModelError, MoeLayer, Projection, Router, Tensor
from moe_cpu.synthetic import random_routing, random_tensor
from moe_cpu.testing import reference
from tests.support import (
    SMALL,
    expert_tensors,
    linux_only,
    same_bits,
    script,
    shared_expert,
    tokens,
    write,
)


@pytest.fixture
def layer():
    return MoeLayer(
        Experts(*expert_tensors()),
        Router(random_tensor("F32", (SMALL.experts, SMALL.hidden)), 2),
        Experts(*shared_expert().values()),
        random_tensor("F32", (1, SMALL.hidden)),
    )


def test_no_attribute_can_be_assigned(layer):
    tensor = layer.experts.up.weight
    for part in (layer, layer.experts, layer.router, layer.experts.up, layer.experts.activation):
        for name in [field.name for field in dataclasses.fields(part)] + ["hidden"]:
            with pytest.raises(AttributeError):
                setattr(part, name, None)
    for part, name in [(tensor, "type"), (tensor, "shape"), (Matmul(tensor[0]), "projections")]:
        with pytest.raises(AttributeError):
            setattr(part, name, None)
    with pytest.raises(ValueError, match="read-only"):
        Projection(tensor, scale=np.ones(8)).scale[0] = 2


def test_replace_makes_a_working_variant(layer):
    x = tokens(seed=77)
    y = layer(x)
    for changes in (
        {"router": copy.replace(layer.router, top_k=1)},
        {"experts": copy.replace(layer.experts, activation="geglu")},
        {"shared": None, "shared_gate": None},
    ):
        variant = copy.replace(layer, **changes)
        exact = reference.run_layer(variant, x, *variant.route(x))
        assert reference.relative_error(variant(x), exact) < 0.02
        assert reference.relative_error(variant(x), y) > 0.05
    assert same_bits(layer(x), y)


def test_a_layer_takes_the_callers_routing_and_keeps_its_shared_expert(layer, rng):
    x = tokens(700)
    assert same_bits(layer(x, *layer.route(x)), layer(x))
    x, ids, weights = random_routing(rng, 9, SMALL._replace(top_k=5))
    shared = layer(x) - layer.experts(x, *layer.route(x))
    y = copy.replace(layer, router=None).submit(x, ids, weights).result()
    assert reference.relative_error(y, layer.experts(x, ids, weights) + shared) < 1e-6


def test_matmul_of_several_tensors_has_the_bits_of_each(pools):
    kinds = {"Q4_K": 200, "Q6_K": 3, "F16": 67, "Q5_K": 64}
    tensors = [random_tensor(name, (rows, 512)) for name, rows in kinds.items()]
    tensors[1] = Projection(tensors[1], np.arange(3), 2)
    for count in (0, 1, 3, 600):
        x = tokens(count, 512)
        for pool in pools if count < 9 else [None]:
            results = zip(Matmul(*tensors, pool=pool)(x), tensors, strict=True)
            assert all(same_bits(y, moe_cpu.matmul(tensor, x)) for y, tensor in results)


@pytest.mark.parametrize("type_name", ["Q4_0", "F32"])
def test_rows_with_gaps_are_used_in_place(type_name, pools):
    whole = random_tensor(type_name, (150, 96 + 5 * (type_name == "F32")))
    odd, x = whole[1::2], tokens(7, whole.shape[1])
    assert np.shares_memory(odd.packed, whole.packed)
    for pool in pools:
        for count in (1, 7):
            y = moe_cpu.matmul(odd, x[:count], pool=pool)
            assert same_bits(y, moe_cpu.matmul(whole, x[:count])[:, 1::2])


def test_indices_mean_what_they_mean_to_numpy():
    tensor, s = random_tensor("Q8_0", (4, 40, 64)), np.s_
    values, mask = tensor.dequantize(), np.eye(4, 40, dtype=bool)
    for index in (s[..., :4, :], s[1, ...], s[..., :], s[:, :, :], s[None], mask, s[:, ::-3], ()):
        assert same_bits(tensor[index].dequantize(), values[index])
    for index in (s[..., :4], s[..., 0], s[..., None], s[:, :, :32], s[0, 0, 0], s[mask, 1]):
        with pytest.raises(IndexError, match="last axis"):
            tensor[index]


def test_doubtful_arguments_are_refused_with_the_reason(layer, rng):
    experts, logits = layer.experts, layer.router.logits
    x, ids, weights = random_routing(rng, 8, SMALL)
    floats = np.ones((8, SMALL.hidden), np.float32)
    writable = Tensor(floats, "F32", floats.shape)
    broadcast = np.lib.stride_tricks.as_strided(np.zeros_like(x), strides=(0, 4))
    refused = copy.replace(layer, router=ModelError("a.gguf", "it is odd", "Use the experts"))
    for message, call in {
        "ids has masked values": lambda: experts(x, np.ma.masked_equal(ids, ids[0, 0]), weights),
        "x has masked values": lambda: layer(np.ma.masked_less(x, 0)),
        "not booleans": lambda: experts(x, ids > 3, weights),
        "out overlaps the weights": lambda: moe_cpu.matmul(writable, x, out=floats[:, :8]),
        "out is broadcast": lambda: layer(x, out=broadcast),
        "no shared expert": lambda: copy.replace(layer, shared=None),
        "scale of tensor holds a NaN": lambda: Projection(logits.weight, scale=np.nan),
        "scale of tensor is infinite": lambda: Projection(logits.weight, scale=np.inf),
        "bias of tensor holds a NaN": lambda: Projection(logits.weight, np.full(8, np.nan)),
        "scale must be finite": lambda: Router(logits, 2, scale=np.nan),
        "least_sum must be finite": lambda: Router(logits, 2, least_sum=np.nan),
        "top_k must be a count": lambda: Router(logits, 2.5),
        "logits must be a Tensor": lambda: Router(floats, 2),
        "up_limit must be positive": lambda: Activation("swiglu_oai", 7, np.nan),
        "has no router": lambda: MoeLayer(experts, None)(x),
        "router must be a Router": lambda: MoeLayer(experts, logits),
        "both ids and weights": lambda: layer(x, ids),
        "it is odd": lambda: refused(x, ids, weights),
        "is 64 wide, and not 128": lambda: Matmul(logits, experts.down.weight[0]),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert (floats == 1).all()


def test_layers_pickle_and_a_files_tensors_go_by_path(layer, tmp_path):
    x, path = tokens(), write(tmp_path / "model.gguf")
    mapped = moe_cpu.load(path).layers[0]
    for original in (layer, mapped):
        assert same_bits(pickle.loads(pickle.dumps(original))(x), original(x))
    product = Matmul(mapped.experts.up.weight[3, 1::2])
    assert same_bits(pickle.loads(pickle.dumps(product))(x)[0], product(x)[0])
    stored = pickle.dumps(mapped)
    assert len(stored) < 2000 < mapped.experts.nbytes
    path.write_bytes(path.read_bytes() + bytes(32))
    with pytest.raises(ModelError, match="has changed"):
        pickle.loads(stored)


@pytest.mark.parametrize("change", ["rewrite", "truncate"])
def test_every_use_of_a_changed_file_raises(tmp_path, change):
    path, x = write(tmp_path / "model.gguf"), tokens()
    os.utime(path, (1, 1))
    model = moe_cpu.load(path)
    layer = model.layers[0]
    routing, view = layer.route(x), layer.experts.up.weight[2]
    product, rebuilt = Matmul(view), Tensor(view.packed, view.type, view.shape)
    layer(x)
    path.write_bytes(path.read_bytes() if change == "rewrite" else b"")
    for use in (
        lambda: layer(x),
        lambda: layer.route(x),
        lambda: layer.submit(x),
        lambda: layer.experts(x, *routing),
        lambda: product(x),
        lambda: moe_cpu.matmul(rebuilt, x),
        view.dequantize,
        model.prefetch,
    ):
        with pytest.raises(ModelError, match="has changed since it was loaded"):
            use()


@linux_only
def test_a_file_may_be_replaced_by_renaming(tmp_path):
    layer = moe_cpu.load(write(tmp_path / "model.gguf")).layers[0]
    y = layer(tokens())
    (tmp_path / "new").write_bytes(b"other")
    (tmp_path / "new").replace(tmp_path / "model.gguf")
    assert same_bits(layer(tokens()), y)


@linux_only
@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets MXCSR")
def test_float64_arguments_round_alike_in_any_mode_of_the_caller():
    script("""
        import ctypes
        x, weights, bias = rng.standard_normal((9, 128)), rng.random((9, 2)), rng.random((8, 128))
        gate, up, down = expert_tensors("F32")
        logits, activation = random_tensor("F32", (8, 128)), moe_cpu.Activation("situ", 0.7, 0.3)
        def results():
            biased = moe_cpu.Projection(down, bias)
            experts = moe_cpu.Experts(gate, up, biased, activation=activation)
            layer = moe_cpu.MoeLayer(experts, moe_cpu.Router(logits, 2, scale=0.1))
            packed = moe_cpu.quantize(x, "Q8_0").packed
            return layer(x), layer(x, np.ones((9, 2), int), weights), packed
        expected = results()
        for mode in (0x400, 0x800, 0xC00):
            assert ctypes.CDLL("libm.so.6").fesetround(mode) == 0
            assert all(map(same_bits, results(), expected))
    """)


@pytest.mark.parametrize("width", [512, 28_672, 262_144])
def test_the_error_of_float_weights_stays_within_its_stated_bound(width):
    """Equal terms are the worst case, since every addition rounds the same way."""
    weights, x = np.full((16, width), 0.1, np.float32), np.full((1, width), 0.7, np.float32)
    exact = x.astype(float) @ weights.astype(float).T
    error = np.abs(moe_cpu.matmul(moe_cpu.quantize(weights, "F32"), x) - exact).max()
    assert error <= (width / 8 + 8) * 2**-24 * exact.max()


@linux_only
@pytest.mark.parametrize("variables", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "cores"}])
def test_a_pool_has_every_core_after_openmp_bound_the_caller(variables):
    source = """
        import ctypes, threading
        threads, *cpus = map(int, sys.argv[1:])
        cpus = set(cpus)
        ctypes.CDLL("libgomp.so.1")
        assert os.sched_getaffinity(0) < cpus
        before, pool = set(threading.enumerate()), moe_cpu.ExpertPool()
        time.sleep(0.1)
        assert pool.threads == threads
        for thread in set(threading.enumerate()) - before:
            assert os.sched_getaffinity(thread.native_id) == cpus
    """
    if moe_cpu.default_pool().threads == 1:
        pytest.skip("needs two cores")
    script(
        source, moe_cpu.default_pool().threads, *os.sched_getaffinity(0), env=os.environ | variables
    )
