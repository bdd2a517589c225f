"""Two ranks on loopback."""

import os
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

from moe_cpu import synthetic
from moe_cpu.synthetic import Shape, random_tensor
from tests.support import block, keys, linux_only, script, shared_expert, write

pytestmark = linux_only
PRELUDE = """
import torch.distributed as dist
from moe_cpu.integrations.distributed import ExpertParallel
from moe_cpu.testing.reference import relative_error
rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}.store", rank=rank, world_size=2)
layer = moe_cpu.load(sys.argv[2]).layers[0]
parallel = ExpertParallel(layer)
"""


def on_two_ranks(source, path):
    """Returns what each rank printed."""
    source = PRELUDE + textwrap.dedent(source) + "\nsys.stdout.flush()\nos._exit(0)"
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with ThreadPoolExecutor() as ranks:
        return list(ranks.map(lambda rank: script(source, rank, path, env=loopback).stdout, (0, 1)))


def test_two_ranks_match_one_process_and_each_other(tmp_path):
    gate = {"blk.0.ffn_gate_inp_shexp.weight": random_tensor("F32", (128,))}
    tensors = block(shape=Shape(128, 64, 7, 4)) | shared_expert() | gate
    first, second = on_two_ranks(
        """
        x = tokens(40).reshape(2, 20, 128)
        ids, weights = layer.route(x)
        ids[0] = -1
        y = parallel(x)
        assert y.shape == x.shape and relative_error(y, layer(x)) < 1e-6
        for part in (layer, layer.experts):
            y = ExpertParallel(part)(x, ids, weights)
            assert relative_error(y, part(x, ids, weights)) < 1e-6
        assert parallel(x[:0]).shape == (0, 20, 128)
        for uneven in (tokens(3 + rank), tokens(3, seed=rank)):
            with pytest.raises(ValueError, match="different inputs"):
                parallel(uneven)
        print(parallel(x).tobytes().hex())
        """,
        write(tmp_path / "model.gguf", keys("qwen2moe", expert_used_count=4), tensors),
    )
    assert first == second != ""


def test_further_parts_are_shared_out_or_refused_by_name(tmp_path):
    source = """
        import copy
        from tests.test_parts import PARTS, inputs_for, layer_with
        layer = layer_with(PARTS)
        with pytest.raises(NotImplementedError, match="MoeLayer.grouped"):
            ExpertParallel(layer)
        with pytest.raises(NotImplementedError, match="Latent.output_norm"):
            ExpertParallel(copy.replace(layer, grouped=None))
        latent = copy.replace(layer.latent, output_norm=None)
        layer, inputs = copy.replace(layer, grouped=None, latent=latent), inputs_for(layer, 9)
        print(relative_error(ExpertParallel(layer)(**inputs), layer(**inputs)))
    """
    assert all(float(error) < 1e-6 for error in on_two_ranks(source, write(tmp_path / "a.gguf")))


def test_each_rank_holds_about_half_of_the_weights(tmp_path):
    synthetic.write_model(tmp_path / "model.gguf", "Q4_0", Shape(1024, 512, 256, 8))
    shares = on_two_ranks(
        """
        parallel(tokens(1000, 1024))
        mapping = open("/proc/self/smaps").read().partition(sys.argv[2] + "\\n")[2]
        print(1024 * int(mapping.partition("Rss:")[2].split()[0]) / layer.experts.nbytes)
        """,
        tmp_path / "model.gguf",
    )
    assert all(0.45 < float(share) < 0.6 for share in shares)


@pytest.mark.parametrize(("fate", "timeout"), [("os._exit(0)", 3600), ("time.sleep(3)", 0.5)])
def test_a_dead_or_silent_rank_gives_an_error(tmp_path, fate, timeout):
    source = f"""
        parallel(tokens())
        dist.barrier()
        if rank == 1:
            {fate}
        else:
            with pytest.raises(RuntimeError, match="another rank") as caught:
                ExpertParallel(layer, timeout={timeout})(tokens())
            print(caught.value)
    """
    assert ("Timed out" in on_two_ranks(source, write(tmp_path / "model.gguf"))[0]) == (timeout < 1)
