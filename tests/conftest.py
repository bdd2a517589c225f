import os

import numpy as np
import pytest

import moe_cpu

for variable in [name for name in os.environ if name.startswith("MOE_CPU_")]:
    del os.environ[variable]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def pools():
    """Every ISA with every way of choosing kernels and of prefetching, on 1 to 3 threads."""
    made = [
        moe_cpu.ExpertPool(threads, isa, guard, linear_prefetch=linear)
        for isa in moe_cpu.available_isas()
        for threads, guard in ((1, 2), (3, 0), (2, 8))
        for linear in (False, True)
    ]
    yield made
    for pool in made:
        pool.close()
