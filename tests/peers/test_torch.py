import copy
import tracemalloc

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

import moe_cpu
from moe_cpu.integrations.torch import MoeModule
from tests.support import linux_only, same_bits, script, tokens, write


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


def test_gradients_and_wrong_arguments_are_refused(layer):
    x = torch.ones(2, 128, requires_grad=True)
    for module in (MoeModule(layer), torch.compile(MoeModule(layer), backend="eager")):
        with pytest.raises(RuntimeError, match="inference-only"):
            module(x)
    with torch.no_grad():
        assert same_bits(MoeModule(layer)(x).numpy(), layer(np.ones((2, 128))))
    with pytest.raises(TypeError, match="both ids and weights"):
        MoeModule(layer.experts)(x.detach())
    with pytest.raises(TypeError, match="int64"):
        MoeModule(layer)(x.long())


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
