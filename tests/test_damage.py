"""The scan for weights that are not finite."""

import numpy as np
import pytest

import moe_cpu
from moe_cpu.synthetic import random_tensor
from moe_cpu.testing import damage, reference


@pytest.mark.parametrize("type_name", moe_cpu.supported_types())
def test_the_scan_finds_just_the_rows_that_decode_to_nan_or_infinity(type_name, monkeypatch):
    """Each row is damaged at another byte, so every scale is hit, wherever the format has it."""
    monkeypatch.setattr(damage, "CHUNK_ROWS", 1000)
    row = random_tensor(type_name, (1, 512)).packed
    size = row.shape[1]
    patterns = [b"\xff" * 8, b"\xff", b"\x00\x7c", b"\x80\x7f", b"\xff\x7b"]
    packed = np.tile(row, (len(patterns), size, 1))
    for rows, pattern in zip(packed, patterns, strict=True):
        for at in range(size):
            rows[at, at : at + len(pattern)] = list(pattern[: size - at])
    tensor = moe_cpu.Tensor(packed, type_name, (len(patterns), size, 512))
    with np.errstate(all="ignore"):
        expected = ~np.isfinite(reference.dequantize(tensor).astype(np.float32)).all(axis=-1)
    assert expected.any() or type_name == "NVFP4"  # whose scales are all finite
    assert (damage.scan(tensor, moe_cpu.default_pool()).not_finite == expected).all()
