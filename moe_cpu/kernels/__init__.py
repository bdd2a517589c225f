"""Decoders, matmul and activations, compiled once per instruction set and chosen at run time."""

import functools
import importlib
from collections.abc import Mapping

from moe_cpu.kernels import _cpu


def _bits(*positions: int) -> int:
    return sum(1 << position for position in positions)


# FMA, AVX and F16C; AVX2; and an operating system that saves the YMM registers.
_AVX2 = {"leaf1_ecx": _bits(12, 28, 29), "leaf7_ebx": _bits(5), "xcr0": _bits(1, 2)}
_REQUIRED_BITS: dict[str, dict[str, int]] = {
    # AVX-512 F, DQ, BW and VL; VNNI; and the mask and ZMM registers saved too.
    "avx512": _AVX2
    | {"leaf7_ebx": _bits(5, 16, 17, 30, 31), "leaf7_ecx": _bits(11), "xcr0": _bits(1, 2, 5, 6, 7)},
    "avx_vnni": _AVX2 | {"leaf7_1_eax": _bits(4)},
    "avx2": _AVX2,
    "neon": {"arm_dot_product": 1},
    "portable": {},
}


def isas_for(registers: Mapping[str, int]) -> list[str]:
    """The ISAs of a CPU with these identification registers, best first."""
    return [
        isa
        for isa, required in _REQUIRED_BITS.items()
        if all(registers[name] & mask == mask for name, mask in required.items())
    ]


_AVAILABLE = isas_for(_cpu.registers())


def available_isas() -> list[str]:
    """The instruction sets that this CPU runs, best first."""
    return list(_AVAILABLE)


@functools.cache
def load_kernels(isa: str) -> object:
    """The capsule of an available ISA's `Kernels` table."""
    return importlib.import_module(f"moe_cpu.kernels.isa.{isa}").kernels


@functools.cache
def supported_types() -> tuple[str, ...]:
    """The ggml types that have a decoder."""
    return tuple(
        sorted(importlib.import_module(f"moe_cpu.kernels.isa.{_AVAILABLE[0]}").format_names)
    )
