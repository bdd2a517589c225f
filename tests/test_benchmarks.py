"""The benchmarks still run. Nothing here judges a time."""

import pytest

from moe_cpu.bench import ggml
from tests.support import python

pytestmark = pytest.mark.skipif(not ggml.is_installed(), reason="needs the peer extra")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (
            "experts.py --shapes granite --types Q4_0 --tokens 1 --rounds 1 --plot PLOT",
            "| granite | Q4_0 |",
        ),
        ("matmul.py --shape 64 256 --types Q4_K --tokens 3 --rounds 1", "x / "),
        ("interfaces.py --parts fixed_cost", "submit: "),
        ("parts.py --shape granite --type Q8_0 --tokens 1 --rounds 1", "| Plain |"),
        ("task_plan.py", "| 64 |"),
    ],
)
def test_benchmark(tmp_path, command, words):
    process = python(
        *(
            tmp_path / "plot.png" if word == "PLOT" else word
            for word in f"benchmarks/{command}".split()
        )
    )
    assert process.returncode == 0, process.stderr
    assert words in process.stdout
    assert (tmp_path / "plot.png").exists() == ("PLOT" in command)
