"""What the CPU and the operating system say of themselves."""
from libc.stdint cimport uint32_t


cdef extern from "cpu.h":
    uint32_t cpuid_register(int leaf, int subleaf, int index)
    uint32_t saved_registers()
    bint has_arm_dot_product()


def registers():
    return {
        "leaf1_ecx": cpuid_register(1, 0, 2),
        "leaf7_ebx": cpuid_register(7, 0, 1),
        "leaf7_ecx": cpuid_register(7, 0, 2),
        "leaf7_1_eax": cpuid_register(7, 1, 0),
        "xcr0": saved_registers(),
        "arm_dot_product": int(has_arm_dot_product()),
    }
