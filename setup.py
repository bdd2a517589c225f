"""Builds the extensions for the baseline CPU, and one kernel module per instruction set."""

import hashlib
import os
import platform
import subprocess
import sysconfig
import threading
from pathlib import Path

import Cython
from Cython.Build import cythonize
from Cython.Build.Dependencies import create_dependency_tree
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
FLAGS += os.environ.get("MOE_CPU_BUILD_FLAGS", "").split()  # for debugging, such as "-O1 -g"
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
KEPT_MODULES = Path("build/modules")
translating = threading.Lock()  # Cython is not thread-safe


def project_files(source: Path) -> list[Path]:
    """The Cython files that a module is made of, and the headers beside them."""
    used = [Path(name).resolve() for name in create_dependency_tree().all_dependencies(str(source))]
    ours = {path for path in used if path.is_relative_to(Path("moe_cpu").resolve())}
    return sorted(ours | {header for path in ours for header in path.parent.glob("*.h")})


class BuildChangedModules(build_ext):
    """Keeps each built module under a digest of its sources and flags.

    pip builds in a new folder with a new Cython each time, so file times would tell nothing.
    """

    def finalize_options(self) -> None:
        super().finalize_options()
        if os.name == "nt":
            self.compiler = self.compiler or "mingw32"  # MSVC lacks GNU C's vector types

    def kept_path(self, extension: Extension, version: str) -> Path:
        commands = self.compiler.compiler_so, self.compiler.linker_so, extension.extra_compile_args
        digest = hashlib.sha256(repr((commands, version, Cython.__version__, DIRECTIVES)).encode())
        for path in project_files(Path(extension.sources[0])):
            digest.update(path.read_bytes())
        suffix = sysconfig.get_config_var("EXT_SUFFIX")
        return KEPT_MODULES / f"{extension.name}-{digest.hexdigest()[:16]}{suffix}"

    def build_extensions(self) -> None:
        version = subprocess.check_output([*self.compiler.compiler_so, "--version"], text=True)
        self.kept = {}
        for extension in self.extensions:
            if ".isa." in extension.name:
                extension.extra_compile_args += UNROLL_FLAGS[
                    "clang" if "clang" in version else "gcc"
                ]
            self.kept[extension.name] = self.kept_path(extension, version)
        self.force, self.parallel = True, self.parallel or os.cpu_count()
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        kept, built = self.kept[extension.name], Path(self.get_ext_fullpath(extension.name))
        if not kept.exists():
            with translating:
                (in_c,) = cythonize(
                    extension, build_dir="build/cython", compiler_directives=DIRECTIVES, force=True
                )
            extension.sources = in_c.sources
            super().build_extension(extension)
            KEPT_MODULES.mkdir(parents=True, exist_ok=True)
            built.copy(kept.with_suffix(".new")).replace(kept)
        built.parent.mkdir(parents=True, exist_ok=True)
        kept.copy(built)


def extension(name: str, flags: list[str]) -> Extension:
    source = Path(*name.split(".")).with_suffix(".pyx")
    return Extension(
        name,
        [source.as_posix()],
        include_dirs=[source.parent.as_posix(), "."],
        extra_compile_args=[*FLAGS, *flags],
        libraries=["m"],
    )


machine = sysconfig.get_platform().rpartition("-")[2]
if machine == "universal2":  # a Mac's Python for two CPUs; an ISA's flags suit only one
    machine = os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}").split()[-1]
isas = ISAS_BY_MACHINE.get(machine, {}) | {"portable": []}
isas = {isa: isas[isa] for isa in os.environ.get("MOE_CPU_BUILD_ISAS", " ".join(isas)).split()}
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
setup(ext_modules=extensions, cmdclass={"build_ext": BuildChangedModules})
