"""Results keep their bits from one commit to the next."""

import pytest

import moe_cpu
from tests.fingerprint import cases, fingerprint, pinned

CASES = cases()


def test_every_case_is_pinned():
    assert CASES.keys() == pinned().keys()


@pytest.mark.parametrize("isa", moe_cpu.available_isas())
@pytest.mark.parametrize("name", CASES)
def test_bits_are_the_pinned_ones(name, isa):
    if isa == "portable" and name.startswith("long/") and name != "long/swiglu":
        pytest.skip("one long window is enough for the slow portable kernels")
    with moe_cpu.ExpertPool(threads=2, isa=isa) as pool:
        assert fingerprint(CASES[name](pool)) == pinned()[name]
