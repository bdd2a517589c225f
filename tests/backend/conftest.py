"""The builds of llama.cpp that the backend is tested in.

LLAMA_CPP_PREFIX names an installation with programs and backend API 2, such as conda-forge's.
llama-cpp-python has API 3.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.support import ROOT


class Build(NamedTuple):
    api: int
    include: Path
    lib: Path
    release: str | None  # of a llama-cpp-python whose source has this API's private headers


def find_build(api):
    if api == 2:
        if "LLAMA_CPP_PREFIX" not in os.environ:
            pytest.skip("LLAMA_CPP_PREFIX is not set")
        prefix = Path(os.environ["LLAMA_CPP_PREFIX"])
        return Build(2, prefix / "include", prefix / "lib", "0.3.23")
    spec = importlib.util.find_spec("llama_cpp") or pytest.skip("llama-cpp-python is not installed")
    package = Path(spec.origin).parent
    return Build(3, package.parent / "include", package / "lib", None)


@pytest.fixture(scope="session", params=[2, 3], ids=["API 2", "API 3"])
def build(request):
    return find_build(request.param)


@pytest.fixture(scope="session")
def programs():
    return find_build(2).lib.with_name("bin")


def run(*command, ours=True, **variables):
    """Under `moe-cpu exec`, or on its own."""
    prefix = [sys.executable, "-m", "moe_cpu", "exec"] if ours else []
    return subprocess.run(
        [*prefix, *map(str, command)],
        capture_output=True,
        text=True,
        errors="replace",
        cwd=ROOT,
        env=os.environ | variables,
        timeout=900,
    )


class Outcome(NamedTuple):
    results: dict  # by path: the logits of each step, then the mean loss; if the model ran
    log: str

    def has_run(self, name):
        """Whether the profile has a step or an operation of this name."""
        return any(name in line.split() for line in self.log.splitlines() if " profile: " in line)


@pytest.fixture(scope="session")
def decode(build, tmp_path_factory):
    return decoder(build, tmp_path_factory.mktemp("decode"))


def decoder(build, folder):
    """Runs models through decode.c, built for this llama.cpp."""
    program, libraries = folder / "decode", ["-lllama", "-lggml", "-lggml-base", "-lm"]
    flags = [
        f"-I{build.include}",
        f"-L{build.lib}",
        f"-Wl,-rpath,{build.lib}",
        f"-DAPI={build.api}",
    ]
    flags.append("-Wl,--allow-shlib-undefined")
    source = Path(__file__).with_name("decode.c")
    subprocess.run(["cc", "-O1", source, "-o", program, *flags, *libraries], check=True)

    def decode(paths, tokens, ours=True, **variables):
        np.asarray(tokens, np.int32).tofile(folder / "tokens")
        outputs = {path: folder / f"{index}.out" for index, path in enumerate(paths)}
        words = [word for pair in outputs.items() for word in pair]
        process = run(program, folder / "tokens", *words, ours=ours, **variables)
        assert process.returncode == 0, process.stderr
        assert ("moe_cpu: active" in process.stderr) == ours, process.stderr
        results = {p: np.fromfile(out, np.float32) for p, out in outputs.items() if out.exists()}
        for out in outputs.values():
            out.unlink(missing_ok=True)
        return Outcome(results, process.stderr)

    return decode
