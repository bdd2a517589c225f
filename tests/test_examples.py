import os

import pytest

from tests.support import python


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("run_layer", "same as layer(x): True"),
        ("toggle_paths", "1 distinct result"),
        ("speculative", "bit for bit: True"),
        ("hybrid_split", "matches the unsplit layer: True"),
    ],
)
def test_example(name, words):
    process = python(f"examples/{name}.py")
    assert process.returncode == 0, process.stderr
    assert words in process.stdout


def test_two_ranks_under_torchrun():
    pytest.importorskip("torch")
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    process = python(
        *launch, "examples/two_ranks.py", env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("matches one process: True") == 2
