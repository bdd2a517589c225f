"""Replaces this process by a llama.cpp program that will load the backend."""

import importlib.util
import os
import select
import shutil
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from moe_cpu.engine.settings import switch
from moe_cpu.errors import printable
from moe_cpu.integrations.llama_cpp import read_toggles
from moe_cpu.integrations.llama_cpp.interpreter import python_variables
from moe_cpu.integrations.llama_cpp.messages import say

MARKER = "MOE_CPU_EXEC_MARKER"  # names a file that the loader deletes
PATIENCE_SECONDS = 15


def _preloading(loader: Path) -> dict[str, str]:
    def with_first(variable: str, entry: object) -> dict[str, str]:
        return {variable: f"{entry}:{os.environ.get(variable, '')}".removesuffix(":")}

    if " " in str(loader):  # which separates the entries of LD_PRELOAD
        return with_first("LD_PRELOAD", loader.name) | with_first("LD_LIBRARY_PATH", loader.parent)
    return with_first("LD_PRELOAD", loader)


def environment() -> dict[str, str]:
    """The variables under which a llama.cpp program loads us. Raises OSError if it cannot."""
    loader = importlib.util.find_spec(f"{__package__}.loader")
    if loader is None or loader.origin is None:
        raise OSError("other programs cannot load moe_cpu on this system; use register()")
    variables = python_variables()
    if variables is None:
        raise OSError("this Python has no shared library; install its libpython package")
    variables |= _preloading(Path(loader.origin)) | {MARKER: ""}
    return {"GGML_BACKEND_PATH": loader.origin, **os.environ, **variables}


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
    read_toggles(switch("linear_prefetch", None, False))  # checks them, and measures nothing
    if shutil.which(command[0]) is None:
        raise FileNotFoundError(f"{printable(command[0])} is not a program, or is not on the PATH")
    try:
        variables = environment()
        variables[MARKER] = _watch(command[0])
    except OSError as error:
        say(f"not active, so llama.cpp runs unchanged: {printable(error)}")
        variables = dict(os.environ)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], list(command), variables)
