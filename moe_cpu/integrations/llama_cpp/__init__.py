"""Runs llama.cpp's matmuls, experts and attention on our engine, by wrapping ggml's CPU backend."""

import ctypes
import os
import threading
from typing import NamedTuple

from moe_cpu.engine.settings import Settings, integer, switch
from moe_cpu.integrations.llama_cpp.messages import say
from moe_cpu.kernels import supported_types
from moe_cpu.models.budget import memory_limit
from moe_cpu.threads.team import THREAD_LIMIT
lazy import moe_cpu.integrations.llama_cpp.backend as backend
lazy import moe_cpu.integrations.llama_cpp.ggml as ggml
lazy from moe_cpu.weights.formats import FORMATS

__all__ = ["register"]

_installing = threading.Lock()


class Toggles(NamedTuple):
    pool: Settings
    most_threads: int
    fuse: bool
    attention: bool


def read_toggles(linear_prefetch: bool | None = None) -> Toggles:
    memory_limit(None)  # a bad one is refused here, though each model reads it as it loads
    return Toggles(
        Settings.read(linear_prefetch=linear_prefetch),
        integer("threads", None, THREAD_LIMIT, 1, THREAD_LIMIT),
        switch("fuse", None, True),
        switch("attention", None, True),
    )


def install(library: ctypes.CDLL) -> int | None:
    """Wraps the CPU backend of the ggml that `library` links, or says in a line why it cannot.

    Returns the address of a backend registry with no devices, for ggml to list.
    """

    def address_of(name: str) -> int:
        if not hasattr(library, name):
            raise ggml.UnknownBuildError(
                f"it does not export {name}, as in ik_llama.cpp or a static build"
            )
        return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0

    with _installing:
        if backend.registry():
            return backend.registry()
        toggles = read_toggles()
        isa = toggles.pool.isa
        if isa == "portable" and not os.environ.get("MOE_CPU_ISA"):
            say("not active: this CPU has no vector instructions that our kernels use")
            return None
        try:
            ggml.bind(address_of, isa, [FORMATS[name] for name in supported_types()])
            version = backend.install(toggles)
        except ggml.UnknownBuildError as error:
            say(f"not active, so llama.cpp runs unchanged: {error}")
            return None
        say(f"active in llama.cpp (backend API {version}), with the {isa} kernels")
        return backend.registry()


def register() -> bool:
    """Speeds up every `llama_cpp.Llama` that is made from here on. Returns whether it could.

    Call it once, before loading a model. Pass `flash_attn=True` to `Llama` as well.
    """
    import llama_cpp

    llama_cpp.llama_backend_init()  # loads the CPU backend, in builds where that is a library
    return install(llama_cpp.llama_cpp._lib) is not None
