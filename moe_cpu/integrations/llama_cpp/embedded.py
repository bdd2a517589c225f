"""What runs when loader.c has started Python inside a llama.cpp program."""

import ctypes
import os
import sys

from moe_cpu.integrations.llama_cpp import install

OTHER_BACKEND = "MOE_CPU_EXEC_OTHER_BACKEND"


def _library_at(address: int) -> ctypes.CDLL:
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), info)
    try:
        return ctypes.CDLL(os.fsdecode(info[0] or b""), os.RTLD_NOLOAD)
    except OSError:  # it is the program itself
        return ctypes.CDLL(None)


def start(caller: int, registry: int) -> None:
    """`caller` is an address in ggml. `registry` is where the loader keeps its answer to ggml."""
    ggml = _library_at(caller)
    if OTHER_BACKEND in os.environ and hasattr(ggml, "ggml_backend_load"):
        ggml.ggml_backend_load(os.environb[OTHER_BACKEND.encode()])
    ctypes.c_void_p.from_address(registry).value = install(ggml)
    sys.stderr.flush()
