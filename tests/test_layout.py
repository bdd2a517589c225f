"""Imports point down the layout."""

import re
from pathlib import Path

import pytest

import moe_cpu

PACKAGE = Path(moe_cpu.__file__).parent
FROM_THE_TOP = [
    *("cli", "bench", "integrations", "synthetic", "testing", "models", "files", "layers"),
    *("engine", "weights", "threads", "kernels", "arrays", "errors"),
]
SOURCES = [path for path in PACKAGE.rglob("*.p[yx]*") if path.suffix != ".pyc"]


def place(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


@pytest.mark.parametrize("name", FROM_THE_TOP)
def test_no_package_imports_upward(name):
    sources = [path.read_text() for path in SOURCES if place(path) == name]
    pattern = r"^\s*(?:lazy )?(?:from|import) moe_cpu(?:\.| import )(\w+)"
    imported = set(re.findall(pattern, "\n".join(sources), re.MULTILINE)) - {"__version__"}
    assert sources
    assert imported <= set(FROM_THE_TOP[FROM_THE_TOP.index(name) :])


def test_every_package_has_its_place():
    assert {place(path) for path in SOURCES} - {"__init__", "__main__"} == set(FROM_THE_TOP)
