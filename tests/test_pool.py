"""The pool under concurrency, and at the ends of its life."""

import gc
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

import moe_cpu
from moe_cpu import ExpertPool, Experts
from moe_cpu.engine import calibration, settings
from moe_cpu.kernels import isas_for
from moe_cpu.synthetic import Shape, random_routing
from tests.support import SMALL, expert_tensors, linux_only, same_bits, tokens, write

BUSY = Shape(512, 256, 12, 10)  # enough work for every stage to be shared out


def our_threads():
    return sum(thread.name.startswith("moe_cpu") for thread in threading.enumerate())


def test_a_keyword_beats_the_environment_which_beats_the_default(monkeypatch):
    default = ExpertPool()
    assert (default.isa, default.nt_guard) == (moe_cpu.available_isas()[0], 2)
    for name, value in {
        "THREADS": " 3 ",
        "ISA": "Portable",
        "NT_GUARD": "0",
        "SPIN_US": "7",
        "LINEAR_PREFETCH": "1",
        "PROFILE": "",
    }.items():
        monkeypatch.setenv(f"MOE_CPU_{name}", value)
    assert repr(ExpertPool()) == (
        "ExpertPool(threads=3, isa='portable', nt_guard=0, spin_us=7, linear_prefetch=True)"
    )
    assert ExpertPool(isa=default.isa).linear_prefetch
    assert not ExpertPool(isa=default.isa, linear_prefetch=False).linear_prefetch
    pool = ExpertPool(threads=1, isa=default.isa, nt_guard=1, spin_us=0)
    assert (pool.threads, pool.isa, pool.nt_guard, pool.spin_us) == (1, default.isa, 1, 0)


@pytest.mark.parametrize(
    ("name", "value", "good"),
    [
        ("ISA", "sse9", "portable"),
        ("THREADS", "0", "1 to 1024"),
        ("THREADS", "two", "1 to 1024"),
        ("NT_GUARD", "-1", "0 to 8"),
        ("SPIN_US", "1.5", "0 to 1000000"),
        ("LINEAR_PREFETCH", "2", "0 to 1"),
        ("PROFILE", "yes", "0 to 1"),
    ],
)
def test_a_bad_setting_lists_the_good_ones(monkeypatch, name, value, good):
    if name != "PROFILE":
        with pytest.raises(ValueError, match=f"^{name.lower()} is .*{good}"):
            ExpertPool(**{name.lower(): value})
    monkeypatch.setenv(f"MOE_CPU_{name}", value)
    with pytest.raises(ValueError, match=f"^MOE_CPU_{name} is .*{good}"):
        ExpertPool()


@pytest.mark.parametrize(
    ("rounds", "linear"),
    [([(2, 1), (2, 1), (1, 9)], True), ([(1, 2), (9, 1), (1, 2)], False), ([(1, 1)], False)],
)
def test_prefetching_follows_most_rounds_of_the_measurement(monkeypatch, rounds, linear):
    monkeypatch.delenv("MOE_CPU_LINEAR_PREFETCH", raising=False)
    monkeypatch.setattr(calibration, "time_both_ways", lambda: rounds)
    monkeypatch.setattr(
        settings, "one_stream_is_faster", calibration.one_stream_is_faster.__wrapped__
    )
    assert ExpertPool(1).linear_prefetch == linear
    assert ExpertPool(1, linear_prefetch=not linear).linear_prefetch != linear


def test_the_measurement_times_both_ways():
    rounds = np.array(calibration.time_both_ways())
    assert rounds.shape[1] == 2
    assert (rounds > 0).all()


HASWELL = {"leaf1_ecx": 0x7FFAFBFF, "leaf7_ebx": 0x27AB, "xcr0": 7}
SKYLAKE_SERVER = HASWELL | {"leaf7_ebx": 0xD39FFFFB, "xcr0": 0xFF}


@pytest.mark.parametrize(
    ("registers", "isas"),
    [
        ({"leaf1_ecx": 0x7FBAE3FF, "leaf7_ebx": 0x281, "xcr0": 7}, []),  # Ivy Bridge
        (HASWELL, ["avx2"]),
        (HASWELL | {"xcr0": 3}, []),  # the system does not save the YMM registers
        (HASWELL | {"leaf7_1_eax": 0x10}, ["avx_vnni", "avx2"]),
        (SKYLAKE_SERVER, ["avx2"]),
        (SKYLAKE_SERVER | {"leaf7_ecx": 0x808}, ["avx512", "avx2"]),  # Cascade Lake
        (SKYLAKE_SERVER | {"leaf7_ecx": 0x808, "xcr0": 7}, ["avx2"]),
        ({"arm_dot_product": 1}, ["neon"]),
    ],
)
def test_isas_need_both_the_cpu_and_the_system(registers, isas):
    nothing = dict.fromkeys([*SKYLAKE_SERVER, "leaf7_ecx", "leaf7_1_eax", "arm_dot_product"], 0)
    assert isas_for(nothing | registers) == [*isas, "portable"]


@linux_only
def test_a_cpu_with_a_vector_isa_does_not_fall_to_portable():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    has_vectors = {"avx2", "fma", "f16c"} <= flags or "asimddp" in flags
    assert (ExpertPool().stats()["isa"] != "portable") == has_vectors


def test_stats_count_what_ran():
    with ExpertPool() as pool:
        experts = Experts(*expert_tensors(), pool=pool)
        experts(tokens(4), [[0, 5], [5, 2], [5, 2], [5, -1]], np.ones((4, 2)))
        stats = pool.stats(reset=True)
        four_tokens = {"register_tile": 256, "tile": 0}
        assert stats["tokens_per_expert"] == [1, 0, 2, 0, 0, 4, 0, 0]
        assert stats["rows"] == {"one_token": 256, "two_tokens": 256} | four_tokens
        assert (stats["windows"], stats["tokens"], stats["bytes_read"]) == (
            1,
            4,
            3 * experts.nbytes // 8,
        )
        assert all(stats["seconds"][stage] > 0 for stage in ("prepare", "gate_up", "down"))
        assert not any(pool.stats()["tokens_per_expert"])


@pytest.mark.parametrize("spin_us", [0, 500])
def test_mixed_calls_from_eight_threads_all_give_the_right_bits(spin_us, rng):
    """STRESS_CALLS=1000000 makes this the long version."""
    pools = [ExpertPool(4, spin_us=spin_us), ExpertPool(2, nt_guard=0, spin_us=spin_us)]
    cases = []
    for pool, shape, count, used in zip(
        pools * 3, [BUSY] * 4 + [SMALL] * 2, (1, 1, 1, 3, 0, 9), (0, 1, 10, 2, 2, 2), strict=True
    ):
        x, ids, weights = random_routing(rng, count, shape)
        ids[:, used:] = -1
        tensors = expert_tensors("Q4_0", shape)
        cases.append(
            (Experts(*tensors, pool=pool), (x, ids, weights), Experts(*tensors)(x, ids, weights))
        )

    long_window = Shape(2048, 32, 16, 8)  # its sum keeps no outputs of slots
    tensors, inputs = expert_tensors("Q4_0", long_window), random_routing(rng, 130, long_window)
    long_case = Experts(*tensors, pool=pools[0]), inputs, Experts(*tensors)(*inputs)

    def caller(seed):
        choices, wrong = np.random.default_rng(seed), 0
        for _ in range(int(os.environ.get("STRESS_CALLS", 8000)) // 8):
            experts, inputs, expected = cases[choices.integers(len(cases))]
            if choices.random() < 0.005:
                experts, inputs, expected = long_case
            way = choices.random()
            wrong += not same_bits(
                experts.submit(*inputs).result() if way < 0.2 else experts(*inputs), expected
            )
            if way > 0.99:
                time.sleep(0.001)
        return wrong

    with ThreadPoolExecutor(8) as callers:
        assert list(callers.map(caller, range(8))) == [0] * 8


def test_a_submitted_job_has_its_inputs_as_they_were(tmp_path, rng):
    with ExpertPool() as pool:
        blocker = Experts(*expert_tensors("Q4_0", BUSY), pool=pool)
        model = moe_cpu.load(write(tmp_path / "model.gguf"), pool=pool)
        layer, inputs = model.layers[0], random_routing(rng, 40, SMALL)
        expected = layer.experts(*inputs), layer(inputs[0])
        blocker.submit(*random_routing(rng, 300, BUSY))
        futures = layer.experts.submit(*inputs), layer.submit(inputs[0])
        for array in inputs:
            array[:] = 0
        model.close()
        del model, layer
        gc.collect()
        assert all(isinstance(future, Future) for future in futures)
        assert not wait(futures, timeout=60).not_done
        assert all(same_bits(f.result(), y) for f, y in zip(futures, expected, strict=True))


def test_a_callback_may_submit_wait_and_close(rng):
    pool, done = ExpertPool(), Future()
    experts, inputs = (
        Experts(*expert_tensors("Q4_0", BUSY), pool=pool),
        random_routing(rng, 200, BUSY),
    )

    def chain(_):
        y = experts.submit(*inputs).result()
        pool.close()
        done.set_result(y)

    first = experts.submit(*inputs)
    first.add_done_callback(chain)
    assert same_bits(done.result(60), first.result())


def test_close_finishes_pending_work_and_then_calls_raise(rng):
    gc.collect()
    pool = ExpertPool(3)
    experts, inputs = (
        Experts(*expert_tensors("Q4_0", BUSY), pool=pool),
        random_routing(rng, 99, BUSY),
    )
    expected = experts(*inputs)
    futures = [experts.submit(*inputs) for _ in range(5)]
    running = our_threads()
    pool.close()
    pool.close()
    assert our_threads() <= running - 4
    assert all(same_bits(future.result(0), expected) for future in futures)
    for call in (experts, experts.submit):
        with pytest.raises(ValueError, match="pool is closed"):
            call(*inputs)


def test_a_dropped_pool_finishes_its_work_and_ends_its_threads(rng):
    tensors, inputs = expert_tensors("Q4_0", BUSY), random_routing(rng, 99, BUSY)
    expected, before = Experts(*tensors)(*inputs), set(threading.enumerate())
    future = Experts(*tensors, pool=ExpertPool(3)).submit(*inputs)
    started = set(threading.enumerate()) - before
    assert same_bits(future.result(), expected)
    for thread in started:
        thread.join(30)
    assert len(started) == 4
    assert not any(thread.is_alive() for thread in started)


def test_a_closed_model_raises(tmp_path):
    with moe_cpu.load(write(tmp_path / "model.gguf")) as model:
        layer, router = model.layers[0], model.tensors["blk.0.ffn_gate_inp.weight"]
        routing = layer.route(tokens())
    for use in (
        lambda: layer(tokens()),
        lambda: layer.experts(tokens(), *routing),
        lambda: moe_cpu.matmul(router, tokens()),
        lambda: model.layers[0],
        router.dequantize,
        model.prefetch,
    ):
        with pytest.raises(ValueError, match="closed"):
            use()
