"""Each operation, and our declarations, in both builds of llama.cpp."""

import os
import subprocess

import pytest

import moe_cpu
from moe_cpu.integrations.llama_cpp import ggml
from tests.backend.conftest import find_build
from tests.real.granite import llama_cpp_source
from tests.support import python, script


def check_inside(build, *arguments, **variables):
    """In a process of its own, as the backend cannot be removed again."""
    variables = os.environ | variables | {"GGML_LIBRARY": str(build.lib / "libllama.so")}
    process = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, env=variables)
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-2000:]


def test_matmuls_and_experts(build):
    check_inside(build, "tests/backend/check_matmuls.py")


def test_attention(build):
    check_inside(build, "tests/backend/check_attention.py")


@pytest.mark.parametrize("isa", moe_cpu.available_isas()[1:])
def test_attention_has_the_same_bits_on_every_isa(isa):
    check_inside(find_build(3), "tests/backend/check_attention.py", "-k", "pinned", TEST_ISA=isa)


@pytest.mark.real
def test_our_declarations_match_the_real_headers(build, tmp_path):
    source = llama_cpp_source(build.release) / "ggml"
    facts = ggml.declarations() | {"GGML_BACKEND_API_VERSION": build.api}
    lines = ['#include "ggml-backend-impl.h"', '#include "ggml-impl.h"']
    lines += [f'_Static_assert({fact} == {value}, "{fact}");' for fact, value in facts.items()]
    (tmp_path / "check.c").write_text("\n".join(lines))
    includes = [f"-I{source / 'include'}", f"-I{source / 'src'}"]
    subprocess.run(["cc", "-fsyntax-only", *includes, tmp_path / "check.c"], check=True)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ("ctypes.c_int.from_address(registry).value = 4", "backend API 4"),
        ("library.ggml_mul_mat = library.ggml_scale_inplace_stand_in", "layout of tensors"),
        ("del library.ggml_custom_4d", "does not export ggml_custom_4d"),
    ],
)
def test_an_unknown_build_gets_one_line_and_is_left_alone(build, damage, reason):
    process = script(
        f"""
        import ctypes
        from moe_cpu.integrations.llama_cpp import install
        real = ctypes.CDLL({str(build.lib / "libllama.so")!r})
        real.ggml_backend_reg_by_name.restype = ctypes.c_size_t
        real.ggml_backend_dev_by_type.restype = ctypes.c_size_t
        registry, device = real.ggml_backend_reg_by_name(b"CPU"), real.ggml_backend_dev_by_type(0)

        class Library:
            missing = set()
            def __getattr__(self, name):
                if name in self.missing:
                    raise AttributeError(name)
                return real.ggml_cont if name.endswith("stand_in") else getattr(real, name)
            def __delattr__(self, name):
                self.missing.add(name)

        library, before = Library(), ctypes.string_at(device, 128)
        {damage}
        assert install(library) is None
        assert ctypes.string_at(device, 128) == before
        """
    )
    (line,) = (line for line in process.stderr.splitlines() if line.startswith("moe_cpu"))
    assert "runs unchanged" in line
    assert reason in line
