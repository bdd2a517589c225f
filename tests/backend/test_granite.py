"""A real model in real programs."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

import numpy as np
import pytest

llama_cpp = pytest.importorskip("llama_cpp")

import moe_cpu  # noqa: E402
from moe_cpu.testing.reference import relative_error  # noqa: E402
from tests.backend.conftest import decoder, find_build, run  # noqa: E402
from tests.real import granite  # noqa: E402
from tests.support import ROOT  # noqa: E402

pytestmark = pytest.mark.real
THREADS = str(moe_cpu.default_pool().threads)


@pytest.fixture(scope="session")
def path():
    return granite.gguf_path("Q4_K_M")


@pytest.fixture(scope="session")
def tokens(path):
    text = " ".join(" ".join(topics[name].split()) for name in ("objects", "execmodel", "types"))
    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False).tokenize(text.encode())[:4096]


@pytest.fixture(scope="session")
def stock_loss(path, tokens, tmp_path_factory):
    """From llama-cpp-python's build, since conda-forge's would take ten minutes without us."""
    decode = decoder(find_build(3), tmp_path_factory.mktemp("stock"))
    return decode([path], tokens, ours=False, THREADS=THREADS).results[path][-1]


def test_perplexity_of_4096_tokens_is_within_half_a_percent(decode, path, tokens, stock_loss):
    loss = decode([path], tokens, THREADS=THREADS).results[path][-1]
    assert (len(tokens), stock_loss < 3) == (4096, True)
    assert np.exp(loss) == pytest.approx(np.exp(stock_loss), rel=0.005)


def test_a_server_with_a_draft_model_answers_concurrent_chats_and_stops_on_ctrl_c(programs, path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -t {THREADS} -c 2048 -np 3 --n-cpu-moe 12"
    command = [sys.executable, "-m", "moe_cpu", "exec", programs / "llama-server", "-m", path]
    command += [*options.split(), "-md", path, "--spec-type", "draft-simple"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(country):
        message = {"role": "user", "content": f"What is the capital of {country}?"}
        body = json.dumps({"messages": [message], "temperature": 0, "max_tokens": 16}).encode()
        with direct.open(f"http://127.0.0.1:{port}/v1/chat/completions", body, 300) as reply:
            return json.load(reply)

    capitals = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima"}
    variables = os.environ | {"MOE_CPU_PROFILE": "1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, cwd=ROOT, env=variables) as server:
        try:
            assert any(b"is listening" in line for line in server.stderr)
            with ThreadPoolExecutor(1 + len(capitals)) as threads:
                log = threads.submit(server.stderr.read)
                try:
                    replies = list(threads.map(ask, capitals))
                finally:
                    server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            server.kill()
    for reply, capital in zip(replies, capitals.values(), strict=True):
        assert capital in reply["choices"][0]["message"]["content"]
    assert any(reply["timings"].get("draft_n_accepted") for reply in replies)
    assert b"moe_cpu gate_up" in log.result()


def test_imatrix_sees_the_same_activations(programs, path, tmp_path):
    (text := tmp_path / "text.txt").write_text(granite.TEXT)
    matrices = []
    for ours in (True, False):
        out = tmp_path / f"{ours}.gguf"
        options = ["-c", 32, "--chunks", 1, "--no-ppl", "--no-mmap", "-t", THREADS]
        process = run(
            programs / "llama-imatrix", "-m", path, "-f", text, "-o", out, *options, ours=ours
        )
        assert process.returncode == 0, process.stderr
        assert ("moe_cpu: active" in process.stderr) == ours
        matrices.append(moe_cpu.load(out).tensors)
    assert matrices[0].keys() == matrices[1].keys()
    for name in ("blk.1.ffn_down_exps.weight.in_sum2", "blk.2.attn_v.weight.in_sum2"):
        assert relative_error(*(matrix[name].dequantize() for matrix in matrices)) < 0.05
