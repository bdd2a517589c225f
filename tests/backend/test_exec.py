"""`moe-cpu exec` and `bench --llama` as commands."""

import json
import signal
import subprocess
import sys

import pytest

from tests.backend.conftest import run
from tests.support import ROOT, linux_only, python

pytestmark = linux_only


def test_a_program_that_never_loads_us_runs_unchanged_after_one_line():
    process = run("sh", "-c", 'printf "%s|" "$@"; exit 7', "name", "--", "--json", "-h", "a b", "")
    assert (process.returncode, process.stdout) == (7, "--|--json|-h|a b||")
    (line,) = process.stderr.splitlines()
    assert "sh has not loaded the backend, and runs unchanged" in line


def test_signals_reach_the_program_with_their_default_actions():
    ours, alone = (run("grep", "SigIgn", "/proc/self/status", ours=on) for on in (True, False))
    assert ours.stdout == alone.stdout != ""
    command = [sys.executable, "-m", "moe_cpu", "exec", "sh", "-c", "echo; exec sleep 100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_a_missing_program_or_a_bad_toggle_is_an_error():
    for process, message in [
        (run("no-such-program"), "no-such-program is not a program"),
        (run("true", MOE_CPU_ATTENTION="off"), "MOE_CPU_ATTENTION is 'off'"),
    ]:
        assert process.returncode == 1
        assert message in process.stderr


@pytest.mark.parametrize("through", ["llama-cpp-python", "llama-bench"])
def test_bench_races_llama_cpp(tmp_path, request, through):
    pytest.importorskip("llama_cpp")
    from tests.peers.llama_models import write_model

    path = write_model(tmp_path / "a.gguf", "qwen3moe", {"context_length": 2048})
    options = ["--rounds", "1", "--depth", "40"]
    if through == "llama-bench":
        options += ["--json", "--program", request.getfixturevalue("programs") / through]
    process = python("-m", "moe_cpu", "bench", "--llama", path, *options)
    assert process.returncode == 0, process.stderr
    if through == "llama-bench":
        speeds = json.loads(process.stdout)["tokens_per_second"]
        assert [len(cases) for cases in speeds.values()] == [3, 3]
    else:
        assert process.stdout.splitlines()[-1].startswith("prompt of 512")
        assert process.stdout.rstrip().endswith("x")
