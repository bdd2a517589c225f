import copy
import pickle
import tracemalloc

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

import moe_cpu
from moe_cpu.integrations.torch import MoeModule, PackedEmbedding, PackedLinear
from moe_cpu.integrations.torch.matrix import PackedMatrix, sharing_input
from moe_cpu.synthetic import random_tensor
from moe_cpu.testing import reference
from tests.support import block, keys, linux_only, same_bits, script, shared_expert, tokens, write


@pytest.fixture
def layer(tmp_path):
    return moe_cpu.load(write(tmp_path / "model.gguf")).layers[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_result_has_the_inputs_dtype_and_the_layers_values(layer, dtype):
    x = torch.from_numpy(tokens(6)).to(dtype).reshape(2, 3, -1).transpose(0, 1)
    expected = torch.from_numpy(layer(x.float().numpy())).to(dtype)
    ids, weights = map(torch.from_numpy, layer.route(x.float().numpy()))
    for y in (
        MoeModule(layer)(x),
        copy.deepcopy(MoeModule(layer)).half()(x),
        MoeModule(layer)(x, ids, weights),
        MoeModule(layer.experts)(x, ids.int(), weights),
    ):
        assert y.dtype == dtype
        assert torch.equal(y, expected)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_the_result_is_on_the_inputs_device(layer):
    x = torch.from_numpy(tokens(3)).half()
    y = MoeModule(layer)(x.to(torch.accelerator.current_accelerator()))
    assert y.device.type == torch.accelerator.current_accelerator().type
    assert torch.equal(y.cpu(), MoeModule(layer)(x))


def test_contiguous_float32_is_not_copied(layer, monkeypatch):
    x, seen = torch.ones(4000, 128), []
    call = type(layer).__call__
    monkeypatch.setattr(
        type(layer), "__call__", lambda *a: seen.extend([a[1], call(*a)]) or seen[1]
    )
    tracemalloc.start()
    y = MoeModule(layer)(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [array.ctypes.data for array in seen] == [x.data_ptr(), y.data_ptr()]
    assert peak < 1.1 * y.nbytes


def test_it_compiles_into_one_graph(layer):
    whole, routed = MoeModule(layer), MoeModule(layer.experts)

    def step(x):
        weights, ids = x[:, :8].topk(2)
        return whole(2 * x) + routed(x, ids, weights)

    compiled = torch.compile(step, fullgraph=True)
    for count in (1, 5, 9):
        x = torch.from_numpy(tokens(count))
        assert torch.equal(compiled(x), step(x))


def test_wrong_arguments_are_refused(layer):
    x = torch.ones(2, 128, requires_grad=True)
    for inputs in (x, x.detach()):
        with pytest.raises(TypeError, match="both ids and weights"):
            MoeModule(layer.experts)(inputs)
    with pytest.raises(TypeError, match="int64"):
        MoeModule(layer)(x.long())
    with pytest.raises(RuntimeError, match="submit computes no gradients"):
        MoeModule(layer).submit(x)


def test_route_and_submit_take_and_give_tensors(tmp_path):
    tensors = block() | shared_expert()
    layer = moe_cpu.load(write(tmp_path / "model.gguf", keys("granitemoe"), tensors)).layers[0]
    module, x = MoeModule(layer), torch.from_numpy(tokens(6)).bfloat16()
    ids, weights = module.route(x)
    assert all(map(np.array_equal, (ids, weights), layer.route(x.float().numpy()), strict=True))
    for y in (
        module(x, ids, weights),
        module.submit(x).result(),
        module.submit(x, ids, weights).result(),
    ):
        assert y.dtype == torch.bfloat16
        assert torch.equal(y, module(x))
    assert not torch.equal(MoeModule(layer.experts)(x, ids, weights), module(x))


def test_modules_pickle_by_path(layer):
    x = torch.from_numpy(tokens(3))
    pickled = pickle.dumps(MoeModule(layer))
    assert len(pickled) < layer.experts.nbytes / 10
    assert torch.equal(pickle.loads(pickled)(x), MoeModule(layer)(x))


def test_packed_modules_compute_what_their_unpacked_twins_do():
    weight, x = random_tensor("Q4_0", (40, 128)), torch.from_numpy(tokens(6)).view(2, 3, -1)
    linear = PackedLinear(moe_cpu.Projection(weight, np.arange(40) / 40, 0.5))
    expected = x @ torch.from_numpy(0.5 * reference.dequantize(weight)).float().T + linear.bias
    assert reference.relative_error(linear(x), expected) < 0.01
    assert reference.relative_error(linear.unpacked()(x), expected) < 1e-5
    embedding, ids = PackedEmbedding(weight).bfloat16(), torch.tensor([[39, 0, 39]])
    assert torch.equal(embedding(ids), embedding.unpacked()(ids))
    assert embedding(ids[:, :0]).shape == (1, 0, 128)
    for id in (-1, 40):
        with pytest.raises(IndexError, match=f"id {id} "):
            embedding(torch.tensor([id]))


def test_a_packed_weight_can_be_read_and_no_write_to_it_is_lost():
    weight = random_tensor("Q4_0", (40, 128))
    linear, values = PackedLinear(weight), torch.from_numpy(weight.dequantize())
    assert torch.equal(linear.weight.data.T[3:5] + 1, values.T[3:5] + 1)
    assert torch.equal(torch.cat(linear.weight.split(8)), values)
    assert linear.weight.detach().cpu().numpy().tolist() == values.tolist()
    for write_to in (
        lambda: linear.weight.data.add_(1),
        lambda: linear.weight[0].zero_(),
        lambda: linear.weight.split(8)[1].zero_(),
        lambda: linear.weight.__setitem__((0, 0), 1),
        lambda: torch.mul(values, 2, out=linear.weight),
        lambda: setattr(linear.weight, "data", values),
        lambda: setattr(linear, "weight", torch.nn.Parameter(values)),
        lambda: linear.weight.requires_grad_(),
        lambda: linear.requires_grad_(),
    ):
        with pytest.raises(RuntimeError, match="read-only"):
            write_to()


def test_matrices_that_share_a_call_follow_an_input_that_changes_in_place():
    weights = [random_tensor("Q8_0", (32, 128), seed) for seed in range(3)]
    matrices = sharing_input([PackedMatrix([moe_cpu.Projection(weight)]) for weight in weights])
    x = torch.from_numpy(tokens(4))
    for index in (0, 1, 1, 2, 0, 2, 1):
        y = matrices[index](x)
        assert same_bits(y.numpy(), moe_cpu.matmul(weights[index], x.numpy()))
        y.zero_()
        x += index % 2


@linux_only
def test_calls_run_on_torchs_threads_with_the_same_bits_and_survive_a_fork():
    script("""
        shape = Shape(512, 256, 16, 4)
        experts = moe_cpu.Experts(*expert_tensors("Q4_0", shape), pool=moe_cpu.ExpertPool(2))
        inputs = random_routing(rng, 200, shape)
        expected = experts(*inputs)
        import torch
        from moe_cpu.threads import openmp
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            assert bool(openmp.parallel_entry(2)) == (threads >= 2)
            for _ in range(20):
                torch.ones(300, 300) @ torch.ones(300, 300)
                future = experts.submit(*inputs)
                assert same_bits(experts(*inputs), expected)
                assert same_bits(future.result(), expected)
        if os.fork() == 0:
            import signal
            signal.alarm(60)
            torch.ones(300, 300) @ torch.ones(300, 300)
            os._exit(not same_bits(experts(*inputs), expected))
        assert os.wait()[1] == 0
    """)
