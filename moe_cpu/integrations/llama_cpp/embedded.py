"""What runs when loader.c has started Python inside a llama.cpp program."""

import ctypes
import os

from moe_cpu.integrations.llama_cpp import install
from moe_cpu.integrations.llama_cpp.weights import enter_python_through


def _library_at(address: int) -> ctypes.CDLL:
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), info)
    try:
        return ctypes.CDLL(os.fsdecode(info[0] or b""), os.RTLD_NOLOAD)
    except OSError:  # it is the program itself
        return ctypes.CDLL(None)


def start(caller: int, registry: int, python_entry: int) -> None:
    """`caller` lies in a library that links ggml. `registry` is where the answer goes."""
    if python_entry:
        enter_python_through(python_entry)
    ctypes.c_void_p.from_address(registry).value = install(_library_at(caller))
