"""Replaces this process by a llama.cpp program that will load the backend."""

import importlib.util
import os
import select
import shutil
import signal
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from moe_cpu.errors import printable
from moe_cpu.integrations.llama_cpp import read_toggles, say
from moe_cpu.integrations.llama_cpp.embedded import OTHER_BACKEND

PATIENCE_SECONDS = 15


def _libpython() -> Path:
    """The prefix comes first, since a Python that was moved still reports where it was built."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}"
    name += ".dylib" if sys.platform == "darwin" else ".so.1.0"
    folders = Path(sys.base_prefix, "lib"), Path(sysconfig.get_config_var("LIBDIR"))
    return next((path for folder in folders if (path := folder / name).exists()), folders[1] / name)


def environment(marker: str = "") -> dict[str, str]:
    """The variables under which a llama.cpp program loads us. Doing so deletes `marker`."""
    loader = importlib.util.find_spec(f"{__package__}.loader")
    if loader is None or loader.origin is None:
        raise OSError("this platform cannot run other programs with moe_cpu; use register()")
    folders = [os.path.abspath(folder) for folder in sys.path]
    variables = dict(os.environ) | {
        "GGML_BACKEND_PATH": loader.origin,
        "MOE_CPU_EXEC_LIBPYTHON": str(_libpython()),
        "MOE_CPU_EXEC_PYTHON": sys.executable,
        "MOE_CPU_EXEC_MARKER": marker,
        "MOE_CPU_EXEC_SOURCE": f"import sys; sys.path[:] = {folders!a}\n"
        f"from {__package__}.embedded import start",
    }
    if (other := os.environ.get("GGML_BACKEND_PATH")) and other != loader.origin:
        variables[OTHER_BACKEND] = other
    return variables


def _report_unless_loaded(program: str, marker: Path, running: int) -> None:
    """`running` is a pipe that ends when the program does."""
    deadline, ended = time.monotonic() + PATIENCE_SECONDS, False
    while marker.exists() and not ended and time.monotonic() < deadline:
        ended = bool(select.select([running], [], [], 0.05)[0])
    if marker.exists():
        marker.unlink()
        say(
            f"not active: {printable(program)} has not loaded the backend, and runs unchanged. "
            "It needs a recent llama.cpp with shared libraries, and not ik_llama.cpp"
        )


def _watch(program: str) -> str:
    """Starts a detached process that speaks up if the marker, whose path it returns, stays."""
    descriptor, marker = tempfile.mkstemp(prefix="moe-cpu-exec-")
    os.close(descriptor)
    running, held_by_program = os.pipe()
    os.set_inheritable(held_by_program, True)
    if child := os.fork():
        os.waitpid(child, 0)
        return marker
    try:
        os.setsid()
        if os.fork() == 0:
            for unused in (0, 1, held_by_program):
                os.close(unused)
            _report_unless_loaded(program, Path(marker), running)
    finally:
        os._exit(0)


def execute(command: Sequence[str]) -> NoReturn:
    """The program keeps this process's id, so signals reach it and its exit status is ours."""
    read_toggles()
    if shutil.which(command[0]) is None:
        raise FileNotFoundError(f"{printable(command[0])} is not a program, or is not on the PATH")
    variables = environment()
    if Path(variables["MOE_CPU_EXEC_LIBPYTHON"]).exists():
        variables["MOE_CPU_EXEC_MARKER"] = _watch(command[0])
    else:
        say(f"not active: install {variables['MOE_CPU_EXEC_LIBPYTHON']}, Python's shared library")
        variables = dict(os.environ)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], list(command), variables)
