"""Results keep their bits from one commit to the next."""

import pytest

import moe_cpu
from tests.fingerprint import cases, fingerprint, pinned

CASES = cases()


def test_every_case_is_pinned():
    assert CASES.keys() == pinned().keys()


@pytest.mark.parametrize("isa", ["avx512", "avx_vnni", "avx2", "neon", "portable"])
def test_every_isa_is_tested_or_seen_to_be_skipped(isa, pools):
    if isa not in moe_cpu.available_isas():
        pytest.skip(f"this CPU does not run {isa}, so no test here uses it")
    assert isa in {pool.isa for pool in pools}


@pytest.mark.parametrize(
    ("name", "isa"),
    [  # one long window is enough for the slow portable kernels
        (name, isa)
        for name in CASES
        for isa in moe_cpu.available_isas()
        if isa != "portable" or name == "long/swiglu" or not name.startswith("long/")
    ],
)
def test_bits_are_the_pinned_ones(name, isa):
    with moe_cpu.ExpertPool(threads=2, isa=isa) as pool:
        assert fingerprint(CASES[name](pool)) == pinned()[name]
