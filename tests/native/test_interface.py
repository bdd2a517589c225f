"""The engine and the threads, driven from Cython with the GIL released."""

import importlib.util
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import moe_cpu
from moe_cpu.synthetic import Shape, random_tensor
from tests.support import expert_tensors, python, same_bits, tokens

SHAPE = Shape(256, 128, 12, 3)


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    folder, packages = tmp_path_factory.mktemp("host"), str(Path(moe_cpu.__file__).parent.parent)
    shutil.copy(Path(__file__).with_name("host.pyx"), folder)
    build = python(
        "-c",
        f"""
import os, setuptools, Cython.Build
os.chdir({str(folder)!r})
host = setuptools.Extension("host", ["host.pyx"], [{packages!r}], extra_compile_args=["-O0"])
modules = Cython.Build.cythonize([host], include_path=[{packages!r}])
setuptools.setup(ext_modules=modules, script_args=["build_ext", "--inplace"])
""",
    )
    assert build.returncode == 0, build.stdout + build.stderr
    spec = importlib.machinery.PathFinder.find_spec("host", [str(folder)])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def tensors():
    return random_tensor("F16", (SHAPE.experts, SHAPE.hidden)), *expert_tensors("Q4_0", SHAPE)


def on_threads(host, threads):
    with ThreadPoolExecutor(threads) as lent:
        leaders, *_ = lent.map(host.join, range(threads), [threads] * threads)
    return leaders


def test_a_layer_on_a_hosts_threads_and_strided_rows_has_pythons_bits(native, tensors):
    host = native.Host(moe_cpu.available_isas()[0], *tensors)
    layer = moe_cpu.MoeLayer(moe_cpu.Experts(*tensors[1:]), moe_cpu.Router(tensors[0], 3))
    for threads, count in [(1, 1), (3, 1), (2, 70), (5, 9), (2, 1500)]:
        x, out = tokens(count, 300)[:, :256], np.zeros((count, 2, 256), np.float32)
        host.begin(x, out[:, 1], 3)
        assert on_threads(host, threads) == "succeeded"
        assert same_bits(out[:, 1], layer(x))
        assert not out[:, 0].any()


@pytest.mark.parametrize(
    ("options", "status"), [({"cancels": True}, "cancelled"), ({"repeats": 60}, "invalid plan")]
)
def test_a_window_that_is_cancelled_or_too_long_writes_nothing(native, tensors, options, status):
    host, out = native.Host(moe_cpu.available_isas()[0], *tensors), np.ones((9, 256), np.float32)
    x = tokens(9, 256)
    host.begin(x, out, 3, **options)
    assert on_threads(host, 2) == status
    assert (out == 1).all()


@pytest.mark.parametrize("threads", [2, 5])
def test_the_others_take_a_stalled_workers_share_and_each_unit_runs_once(native, threads):
    workers = np.zeros(1200 * threads, np.int64)
    on_threads(native.StalledLoop(workers), threads)
    assert workers.min() >= 1
    assert workers.max() <= threads
    assert 0 < (workers == 2).sum() <= 1200 // (5 * (threads - 1) + 1)
