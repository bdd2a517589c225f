"""Submitted jobs: cancelling, merging, callbacks, and the ends of a pool's life."""

import asyncio
import contextlib
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import numpy as np
import pytest

import moe_cpu
from moe_cpu import ExpertPool, Experts
from moe_cpu.engine import futures as limits
from moe_cpu.synthetic import Shape, random_routing
from tests.support import SMALL, expert_tensors, linux_only, same_bits, script, tokens, write


@pytest.fixture
def pool():
    with ExpertPool(2) as pool:
        yield pool


@contextlib.contextmanager
def kept_busy(pool):
    """Far more work is queued than the block takes, and what is left of it is cancelled."""
    shape = Shape(1024, 1024, 4, 4)
    experts = Experts(*expert_tensors("F32", shape), pool=pool)
    inputs = random_routing(np.random.default_rng(0), 100, shape)
    jobs = [experts.submit(*inputs) for _ in range(200)]
    yield
    assert sum(job.cancel() for job in reversed(jobs)), "the pool ran out of work"
    wait(jobs)


def test_a_job_that_has_not_started_can_be_cancelled(pool, rng):
    experts, inputs = Experts(*expert_tensors(), pool=pool), random_routing(rng, 3, SMALL)
    out, called = np.ones_like(inputs[0]), []
    with kept_busy(pool), ThreadPoolExecutor(1) as waiter:
        future, later = experts.submit(*inputs, out=out), experts.submit(*inputs)
        future.add_done_callback(called.append)
        waiting = waiter.submit(future.result)
        assert not future.running()
        assert future.cancel()
        assert future.cancel()
        assert isinstance(waiting.exception(), CancelledError)
    assert same_bits(later.result(), experts(*inputs))
    assert not later.cancel()
    assert called == [future]
    assert wait([future], timeout=0).done
    assert (out == 1).all()


def test_single_tokens_that_wait_for_one_layer_share_a_window(pool, tmp_path):
    first, second = (moe_cpu.load(write(tmp_path / f"{n}.gguf"), pool=pool).layers[0] for n in "ab")
    x = tokens(16)
    expected, routing = first(x), first.route(x)
    with kept_busy(pool):
        jobs = [
            (first.submit(row), second.experts.submit(row, ids, weights))
            for row, ids, weights in zip(x, *routing, strict=True)
        ]
    for column in zip(*jobs, strict=True):
        assert same_bits(np.stack([job.result() for job in column]), expected)
    stats = pool.stats()
    long_windows, rest = divmod(stats["tokens"] - 4 * 16, 100)
    assert (stats["windows"] - long_windows, rest) == (4, 0)


def test_callers_of_single_tokens_are_served_between_long_jobs(pool, tmp_path):
    layer, x = moe_cpu.load(write(tmp_path / "a.gguf"), pool=pool).layers[0], tokens(16)
    with kept_busy(pool), ThreadPoolExecutor(16) as callers:
        rows = list(callers.map(layer, x))
    assert same_bits(np.stack(rows), layer(x))


def test_any_number_of_callbacks_may_wait_for_each_other_and_for_the_pool(pool, rng):
    experts, inputs = Experts(*expert_tensors(), pool=pool), random_routing(rng, 3, SMALL)
    everyone, results = threading.Barrier(21, timeout=60), []

    def callback(_):
        everyone.wait()
        results.append(wait([experts.submit(*inputs)]).done.pop().result())
        everyone.wait()

    with kept_busy(pool):
        for _ in range(20):
            experts.submit(*inputs).add_done_callback(callback)
    everyone.wait()
    everyone.wait()
    assert [same_bits(y, experts(*inputs)) for y in results] == [True] * 20


def test_asyncio_can_await_a_job(pool, rng):
    experts, inputs = Experts(*expert_tensors(), pool=pool), random_routing(rng, 3, SMALL)

    async def main():
        return await asyncio.wrap_future(experts.submit(*inputs))

    assert same_bits(asyncio.run(main()), experts(*inputs))


@pytest.mark.parametrize(("name", "limit"), [("MAX_PENDING_JOBS", 8), ("MAX_PENDING_BYTES", 2e6)])
def test_submit_waits_when_too_much_is_pending(pool, rng, monkeypatch, name, limit):
    monkeypatch.setattr(limits, name, limit)
    shape = Shape(1024, 1024, 4, 4)
    experts, inputs = (
        Experts(*expert_tensors("F32", shape), pool=pool),
        random_routing(rng, 60, shape),
    )
    jobs = []
    for _ in range(24):
        jobs.append(experts.submit(*inputs))
        assert sum(not job.done() for job in jobs) <= 9


def test_closing_during_submits_gives_results_or_says_that_the_pool_is_closed(rng):
    inputs, tensors = random_routing(rng, 1, SMALL), expert_tensors()
    expected = Experts(*tensors)(*inputs)

    def submit_until_closed(experts, started):
        jobs = []
        with pytest.raises(ValueError, match="pool is closed"):  # noqa: PT012
            while True:
                jobs.append(experts.submit(*inputs))
                started.set()
        return jobs

    with ThreadPoolExecutor(3) as callers:
        for _ in range(10):
            experts, started = Experts(*tensors, pool=ExpertPool(2)), threading.Event()
            submitters = [callers.submit(submit_until_closed, experts, started) for _ in range(3)]
            started.wait()
            experts.pool.close()
            jobs = [job for submitter in submitters for job in submitter.result()]
            assert all(same_bits(job.result(60), expected) for job in jobs)


def test_submit_works_after_the_main_thread_has_returned_and_at_exit():
    process = script("""
        import atexit, threading
        experts, inputs = moe_cpu.Experts(*expert_tensors()), random_routing(rng, 900, SMALL)
        def report(future):
            print(same_bits(future.result(), experts(*inputs)), flush=True)
        def late():
            threading.main_thread().join()
            report(experts.submit(*inputs))
            for _ in range(3):
                experts.submit(*inputs).add_done_callback(lambda _: report(experts.submit(*inputs)))
        threading.Thread(target=late).start()
        atexit.register(lambda: experts.submit(*inputs).add_done_callback(report))
    """)
    assert process.stdout.count("True") == 5, process.stderr


@linux_only
def test_a_closed_pool_frees_its_scratch_memory():
    script("""
        pool = moe_cpu.ExpertPool(2)
        tensor, x = random_tensor("F32", (16, 40_000)), tokens(512, 40_000)
        moe_cpu.matmul(tensor, x, pool=pool)
        before = memory_bytes("RssAnon")
        pool.close()
        assert before - memory_bytes("RssAnon") > 70e6
    """)
