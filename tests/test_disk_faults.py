"""Files and disks that fail during a call, and forks, signals and closing with reads in flight."""

import pytest

from moe_cpu import synthetic
from moe_cpu.synthetic import Shape
from tests.support import linux_only, script

pytestmark = linux_only
SETUP = """
        import pytest, signal, threading
        path, pool = sys.argv[1], moe_cpu.ExpertPool(2)
        x, long_x = tokens(40, 512), tokens(20_000, 512)
        def once_running(action):
            def wait_and_act():
                while pool.stats()["windows"] < 1:
                    time.sleep(0.001)
                action()
            pool.stats(reset=True)
            threading.Thread(target=wait_and_act).start()
"""


@pytest.fixture
def path(tmp_path):
    synthetic.write_model(tmp_path / "model.gguf", "Q4_0", Shape(512, 256, 32, 4), 2)
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("memory", [None, "2MB"])
@pytest.mark.parametrize("has_faulthandler", [False, True])
def test_a_file_truncated_during_a_call_raises(path, memory, has_faulthandler):
    """A submitted job is not checked between its windows, so it must meet the missing pages."""
    script(
        SETUP
        + f"""
        import faulthandler
        layer = moe_cpu.load(path, pool=pool, memory={memory!r}).layers[1]
        if {has_faulthandler}:
            faulthandler.enable()
        once_running(lambda: os.truncate(path, 100_000))
        with pytest.raises(moe_cpu.ModelError, match="model.gguf: the file has changed"):
            layer.submit(np.tile(long_x, (3, 1))).result()
        with pytest.raises(moe_cpu.ModelError):
            layer(x)
        assert np.isfinite(moe_cpu.matmul(random_tensor("Q4_0", (8, 512)), x, pool=pool)).all()
    """,
        path,
    )


def test_a_lost_page_spoils_the_mapping_even_if_the_file_looks_the_same(path):
    """As after a disk error. Outside our own reads, the signal takes its usual course."""
    script(
        SETUP
        + """
        from moe_cpu.weights.faults import Reading
        layer, status = moe_cpu.load(path).layers[1], os.stat(path)
        packed = layer.experts.down.weight.packed
        os.truncate(path, 100_000)
        if os.fork() == 0:
            packed.max()
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGBUS
        with Reading(None):
            packed.max()
        os.truncate(path, status.st_size)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(moe_cpu.ModelError, match="could not be read"):
            layer(x)
    """,
        path,
    )


def test_a_read_error_raises_and_the_model_recovers_with_the_disk(path):
    script(
        SETUP
        + """
        import fcntl
        model = moe_cpu.load(path, pool=pool, memory="2MB")
        def is_direct(descriptor):
            is_model = os.path.realpath(f"/proc/self/fd/{descriptor}") == path
            return is_model and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
        [descriptor] = filter(is_direct, map(int, os.listdir("/proc/self/fd")))
        working = os.dup(descriptor)
        os.dup2(os.open(os.path.dirname(path), os.O_RDONLY), descriptor)
        for fail in (model.layers[0], lambda x: model.layers[1].submit(x).result()) * 10:
            with pytest.raises(moe_cpu.ModelError, match="model.gguf: an expert could not be read"):
                fail(x)
        with pytest.raises(moe_cpu.ModelError, match="Is a directory"):
            model.prefetch()
        time.sleep(0.1)
        os.dup2(working, descriptor)
        assert same_bits(model.layers[0](x), moe_cpu.load(path).layers[0](x))
    """,
        path,
    )


def test_fork_ctrl_c_and_close_are_safe_with_reads_in_flight(path):
    script(
        SETUP
        + """
        mapped = moe_cpu.load(path).layers[0]
        expected = mapped(x)
        model = moe_cpu.load(path, pool=pool, memory="2MB")
        layer = model.layers[0]
        future = layer.submit(long_x)
        for uses_model in (True, True, False):
            if os.fork() == 0:
                assert not uses_model or same_bits(layer(x), expected)
                model.close()
                os._exit(0)
            assert os.wait()[1] == 0
        assert same_bits(future.result()[-40:], mapped(long_x[-40:]))

        signal.signal(signal.SIGINT, signal.default_int_handler)
        once_running(lambda: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            while True:
                layer(long_x)
        assert same_bits(layer(x), expected)

        time.sleep(0.1)
        future, threads = layer.submit(long_x[:3000]), len(os.listdir("/proc/self/task"))
        model.close()
        assert same_bits(future.result(), mapped(long_x[:3000]))
        time.sleep(0.1)
        assert len(os.listdir("/proc/self/task")) == threads - 8  # the readers
    """,
        path,
    )
