"""What the runtime does to a whole process: forks, signals, exit, CPU time and memory."""

import os
import platform

import numpy as np
import pytest

import moe_cpu
from moe_cpu import synthetic
from moe_cpu.synthetic import Shape
from tests.support import block, gguf_header, keys, linux_only, same_bits, script, tokens, write

SETUP = """
        shape = Shape(512, 256, 16, 4)
        experts = moe_cpu.Experts(*expert_tensors("Q4_0", shape), pool=moe_cpu.ExpertPool(3))
        small, large = random_routing(rng, 5, shape), random_routing(rng, 20_000, shape)
        expected = experts(*small)
"""


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """220 MB of experts."""
    path = tmp_path_factory.mktemp("large") / "model.gguf"
    synthetic.write_model(path, "Q4_0", Shape(1024, 512, 256, 8))
    yield path
    path.unlink()


@linux_only
def test_a_forked_child_works_even_with_jobs_in_flight():
    script(
        SETUP
        + """
        import threading
        future = experts.submit(*large)
        caller = threading.Thread(target=experts, args=large)
        caller.start()
        for _ in range(5):
            if os.fork() == 0:
                assert future.done()
                assert same_bits(experts(*small), expected)
                assert same_bits(experts.submit(*small).result(), expected)
                sys.exit(0)
            assert os.wait()[1] == 0
        assert future.result().shape == large[0].shape
    """
    )


def layer_output(path):
    return moe_cpu.load(path).layers[0](tokens())


def test_a_spawned_child_works(tmp_path):
    import multiprocessing

    path = write(tmp_path / "model.gguf")
    with multiprocessing.get_context("spawn").Pool(1) as children:
        assert same_bits(children.apply(layer_output, [path]), layer_output(path))


@linux_only
def test_ctrl_c_stops_a_long_call_and_the_pool_stays_usable():
    script(
        SETUP
        + """
        import signal, threading
        def interrupt():
            while experts.pool.stats()["windows"] < 3:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        try:
            experts(*(np.tile(array, (5, 1)) for array in large))
        except KeyboardInterrupt:
            pass
        assert experts.pool.stats()["tokens"] < 100_000
        assert same_bits(experts(*small), expected)
    """
    )


def test_a_submitted_call_finishes_while_the_caller_holds_the_gil():
    script(
        SETUP
        + """
        x, ids, weights = (array[:2000] for array in large)
        wanted, out = experts(x, ids, weights).tobytes(), np.zeros_like(x)
        experts.submit(*small).result()
        sys.setswitchinterval(1000)
        future, deadline = experts.submit(x, ids, weights, out=out), time.monotonic() + 60
        while bytes(out.data) != wanted:
            assert time.monotonic() < deadline
        assert not future.done()
    """
    )


def test_the_interpreter_exits_with_work_pending_and_prints_the_profile():
    process = script(
        SETUP
        + """
        import threading
        experts.submit(*large).add_done_callback(lambda future: print(future.result().shape))
        def call_for_ever():
            while True:
                experts(*small)
        threading.Thread(target=call_for_ever, daemon=True).start()
    """,
        env=os.environ | {"MOE_CPU_PROFILE": "1"},
    )
    assert process.stdout.strip() == "(20000, 512)"
    assert "moe_cpu rows: {'one_token': " in process.stderr


@linux_only
def test_an_idle_pool_sleeps_and_the_callers_affinity_is_untouched():
    script(
        "\n        affinity = os.sched_getaffinity(0)"
        + SETUP
        + """
        time.sleep(0.3)
        experts.submit(*small).result()
        start = time.process_time()
        time.sleep(1)
        assert time.process_time() - start < 0.01
        assert os.sched_getaffinity(0) == affinity
    """
    )


@linux_only
def test_a_failed_allocation_raises_and_the_pool_recovers():
    script(
        SETUP
        + """
        import resource
        wide = np.zeros((1, 65_000), int), np.ones((1, 65_000))
        experts.submit(*small).result()
        limit = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes("VmData") + (20 << 20), limit[1]))
        for call in (experts, lambda *inputs: experts.submit(*inputs).result()):
            with pytest.raises(MemoryError, match="scratch"):
                call(small[0][:1], *wide)
        resource.setrlimit(resource.RLIMIT_DATA, limit)
        assert same_bits(experts(*small), expected)
    """
    )


@linux_only
@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets MXCSR")
def test_flush_to_zero_and_rounding_modes_change_no_bit():
    script("""
        import ctypes
        tensor, x = random_tensor("F32", (512, 256)), tokens(9, 256) * np.float32(1e-39)
        tiny = moe_cpu.Tensor(bytes([0]) + bytes([0x11] * 16), "MXFP4", (32,))
        expected = moe_cpu.matmul(tensor, x), tiny.dequantize()
        assert all(values.all() for values in expected)
        libm, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        libm.fegetenv(state)
        state[7] |= 0xE040  # flush to zero, denormals are zero, round towards zero
        libm.fesetenv(state)
        for pool in (None, moe_cpu.ExpertPool(3)):
            assert same_bits(moe_cpu.matmul(tensor, x, pool=pool), expected[0])
        assert same_bits(tiny.dequantize(), expected[1])
        libm.fegetenv(state)
        assert state[7] & 0xE040 == 0xE040
    """)


@linux_only
def test_weights_are_not_copied_and_close_unmaps_them(large_model):
    script(
        """
        before = memory_bytes("RssAnon")
        with moe_cpu.load(sys.argv[1]) as model:
            layer = model.layers[0]
            for ids in np.arange(256).reshape(-1, 8):
                layer.experts(tokens(1, 1024)[0], ids, np.ones(8))
            assert memory_bytes("RssFile") > 220e6
            assert memory_bytes("RssAnon") - before < 16e6
        assert sys.argv[1] not in open("/proc/self/maps").read()
    """,
        large_model,
    )


@linux_only
def test_prefetch_and_lock_bring_in_what_was_asked_for(large_model, tmp_path):
    script(
        """
        import resource
        model = moe_cpu.load(sys.argv[1])
        model.layers[0]
        before = memory_bytes("RssFile")
        model.prefetch(0, experts=[*range(64), -1])
        assert 55e6 < memory_bytes("RssFile") - before < 100e6
        model.prefetch()
        assert memory_bytes("RssFile") - before > 220e6
        with pytest.raises(ValueError, match="out of range"):
            model.prefetch([0], [256])
        with moe_cpu.load(sys.argv[2], lock=True):
            assert memory_bytes("VmLck") > 55e3
        assert memory_bytes("VmLck") == 0

        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
        if os.geteuid() == 0:  # root may lock past the limit
            import ctypes
            ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
        with pytest.raises(moe_cpu.ModelError, match="ulimit -l"):
            moe_cpu.load(sys.argv[2], lock=True)
    """,
        large_model,
        write(tmp_path / "small.gguf"),
    )


@linux_only
def test_memory_stays_flat_with_more_tokens_and_more_calls():
    script(
        SETUP
        + """
        x, ids, weights = large
        x, out = x.astype(np.float16), np.ones_like(x)
        for _ in range(200):
            experts.submit(*small).result()
        experts(x[:2048], ids[:2048], weights[:2048], out=out[:2048])
        open("/proc/self/clear_refs", "w").write("5")
        before = memory_bytes("VmHWM")
        experts(x, ids, weights, out=out)
        for _ in range(5000):
            experts.submit(*small).result()
        assert memory_bytes("VmHWM") - before < 5e6
    """
    )


@linux_only
def test_tensors_and_offsets_past_4_gib(tmp_path):
    """A sparse file, of which only the last expert is written."""
    count, infos, offset, last_experts = 140_000, [], 0, {}
    small = block(types="F32")
    for name, tensor in list(small.items())[1:]:
        size = tensor[0].nbytes
        infos.append((name, (count, *tensor.shape[1:]), 0, offset))
        offset += count * size
        last_experts[offset - size] = tensor[0].packed.tobytes()
    header = gguf_header(keys("gemma4"), infos)
    with (tmp_path / "huge.gguf").open("wb") as file:
        file.write(header)
        for at, data in last_experts.items():
            file.seek(len(header) + at)
            file.write(data)
    experts = moe_cpu.load(tmp_path / "huge.gguf").layers[0].experts
    expected = moe_cpu.Experts(*list(small.values())[1:], activation="geglu")
    ones = np.ones((5, 1), int)
    assert experts.up.weight.nbytes > 2**32
    assert same_bits(
        experts(tokens(), ones * (count - 1), ones), expected(tokens(), ones * 0, ones)
    )


@linux_only
def test_experts_stay_within_their_memory_limit_page_cache_included(large_model):
    script(
        """
        import ctypes, mmap
        def in_page_cache():
            with open(sys.argv[1], "rb") as file:
                mapping = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
            pages = np.zeros(-(-mapping.size // mmap.PAGESIZE), np.uint8)
            ctypes.CDLL(None).mincore(mapping.ctypes, ctypes.c_size_t(mapping.size), pages.ctypes)
            return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE

        x = tokens(300, 1024)
        with moe_cpu.load(sys.argv[1]) as model, open(sys.argv[1], "rb") as file:
            expected = model.layers[0](x)
            os.fsync(file.fileno())
        assert in_page_cache() > 200e6
        before = memory_bytes("RssAnon")
        with moe_cpu.load(sys.argv[1], memory="50MB") as model:
            for part in (slice(0, 1), slice(1, 9), slice(None), slice(9, 10)):
                assert same_bits(model.layers[0](x[part]), expected[part])
                assert memory_bytes("RssAnon") - before + in_page_cache() < 55e6
        assert memory_bytes("RssAnon") - before < 5e6
        assert sys.argv[1] not in open("/proc/self/maps").read()
        """,
        large_model,
    )
