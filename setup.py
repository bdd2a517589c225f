"""Builds the extensions for the baseline CPU, and one kernel module per instruction set."""

import os
import platform
import subprocess
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
X86_ISAS = {
    "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"],
    "avx_vnni": [*AVX2, "-mavxvnni"],
    "avx2": AVX2,
}
ARM_ISAS = {"neon": ["-march=armv8.2-a+dotprod"]}
ISAS_BY_MACHINE = {"x86_64": X86_ISAS, "amd64": X86_ISAS, "aarch64": ARM_ISAS, "arm64": ARM_ISAS}

# These follow the user's CFLAGS, so that nothing there can change a result's bits.
FLAGS = ["-O3", "-fno-fast-math", "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv"]
FLAGS += ["-g0", "-Wno-uninitialized", "-Wno-unused-function"]  # debug info doubles the build time
if os.name == "nt":
    FLAGS += ["-Wa,-muse-unaligned-vector-move"]  # MinGW does not align vectors on the stack
# A decoder's loops must unroll, or its shifts and indices do not become constants.
UNROLL_FLAGS = {
    "gcc": [
        "--param=max-completely-peeled-insns=8000",
        "--param=max-completely-peel-times=32",
        "--param=max-peel-branches=200",
        "-fno-inline-functions-called-once",  # or it joins kernels into one that compiles slowly
    ],
    "clang": ["-mllvm", "-unroll-threshold=8000"],
}
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
    "auto_pickle": False,
}


class BuildInParallel(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        if os.name == "nt":
            self.compiler = self.compiler or "mingw32"  # MSVC lacks GNU C's vector types

    def build_extensions(self) -> None:
        version = subprocess.check_output([*self.compiler.compiler_so, "--version"], text=True)
        for extension in self.extensions:
            if ".isa." in extension.name:
                extension.extra_compile_args += UNROLL_FLAGS[
                    "clang" if "clang" in version else "gcc"
                ]
        self.parallel = self.parallel or os.cpu_count()
        super().build_extensions()


def extension(name: str, flags: list[str]) -> Extension:
    source = Path(*name.split(".")).with_suffix(".pyx")
    return Extension(
        name,
        [source.as_posix()],
        include_dirs=[source.parent.as_posix(), "."],
        depends=[header.as_posix() for header in source.parent.glob("*.h")],
        extra_compile_args=[*FLAGS, *flags],
        libraries=["m"],
    )


machine = sysconfig.get_platform().rpartition("-")[2]
if machine == "universal2":  # a Mac's Python for two CPUs; an ISA's flags suit only one
    machine = os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}").split()[-1]
isas = ISAS_BY_MACHINE.get(machine, {}) | {"portable": []}
extensions = [extension(f"moe_cpu.kernels.isa.{isa}", flags) for isa, flags in isas.items()]
extensions += [
    extension(".".join(source.with_suffix("").parts), [])
    for source in sorted(Path("moe_cpu").rglob("*.pyx"))
    if source.parent.name != "isa"
]
if os.name == "posix":  # a library for ggml to load, and not a module
    loader = "moe_cpu/integrations/llama_cpp/loader"
    extensions.append(
        Extension(loader.replace("/", "."), [f"{loader}.c"], libraries=["dl", "pthread"])
    )
setup(
    ext_modules=cythonize(extensions, build_dir="build/cython", compiler_directives=DIRECTIVES),
    cmdclass={"build_ext": BuildInParallel},
)
