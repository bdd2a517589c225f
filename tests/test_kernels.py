"""Format x ISA x kernel path x shape, against gguf's dequantisers and float64."""

import ctypes
import mmap

import numpy as np
import pytest

import moe_cpu
from moe_cpu import Tensor, matmul
from moe_cpu.synthetic import random_tensor
from moe_cpu.testing import reference
from moe_cpu.weights.formats import FORMATS
from tests.support import FLOAT_TYPES, QUANTIZED_TYPES, linux_only, same_bits, tokens

every_type = pytest.mark.parametrize("type_name", moe_cpu.supported_types())


def as_multiplied(x, type_name):
    """The activations that the numeric contract allows: int8 in groups of 32."""
    x = x.astype(np.float64)
    if type_name in FLOAT_TYPES:
        return x
    groups = x.reshape(len(x), -1, 32)
    scales = np.maximum(np.abs(groups).max(axis=-1, keepdims=True) / 127, 1e-300)
    return (np.rint(groups / scales) * scales).reshape(x.shape)


def whole_numbers(rng, count, width):
    """Activations that int8 holds exactly, so that only float32 rounding is left."""
    x = rng.integers(-127, 128, (count, width)).astype(np.float32)
    x[:, ::32] = 127
    return x


def check_everywhere(tensor, x, pools, counts=(1, 2, 3, 4, 5, 8)):
    y = matmul(tensor, x)
    weights, inputs = reference.dequantize(tensor), as_multiplied(x, tensor.type)
    bound = 1e-5 * np.abs(inputs).sum(axis=1, keepdims=True) * np.abs(weights).max(axis=1)
    assert (np.abs(y - inputs @ weights.T) <= bound).all()
    for pool in pools:
        for count in (*counts, len(x)):
            assert same_bits(matmul(tensor, x[-count:], pool=pool), y[-count:]), (pool, count)


def tame_blocks(blocks, type_name):
    """Those whose random scales are finite and far from float32's limits."""
    format = FORMATS[type_name]
    with np.errstate(all="ignore"):
        values = reference.dequantize(
            Tensor(blocks, type_name, (len(blocks), format.block_weights))
        )
    peaks = np.abs(values).max(axis=1)
    return blocks[(peaks < 1e12) & (peaks > 1e-12)]


@every_type
def test_ragged_shapes_are_accurate_with_the_same_bits_everywhere(type_name, pools, rng):
    block = FORMATS[type_name].block_weights
    widths = {
        block,
        3 * block,
        *(w for w in (32, 96, 576, 704, 1408, 2880, 4352) if w % block == 0),
    }
    if type_name in FLOAT_TYPES:
        widths |= {9, 17, 41, 1001}
    row_counts = [1, 3, 7, 16, 17, 33, 50, 131]
    for index in range(max(len(widths), len(row_counts))):
        shape = row_counts[index % len(row_counts)], sorted(widths)[index % len(widths)]
        check_everywhere(random_tensor(type_name, shape), whole_numbers(rng, 13, shape[1]), pools)


@every_type
def test_each_kernel_path_really_runs(type_name, pools):
    tensor = random_tensor(type_name, (40, 256))
    expected = {
        2: ["one_token", "two_tokens", "register_tile", "tile"],
        0: ["tile", "tile", "register_tile", "tile"],
        8: ["one_token", "two_tokens", "one_token two_tokens", "tile"],
    }
    for pool in pools:
        for count, paths in zip((1, 2, 3, 9), expected[pool.nt_guard], strict=True):
            pool.stats(reset=True)
            matmul(tensor, tokens(count, 256), pool=pool)
            stats = pool.stats()
            assert [path for path, rows in stats["rows"].items() if rows] == paths.split()
            assert (stats["isa"], stats["bytes_read"]) == (pool.isa, tensor.nbytes)


def test_every_tile_size_and_batch_boundary(pools, rng):
    for type_name in ("Q2_0", "Q5_K", "Q2_K", "Q6_K", "IQ2_S", "IQ3_XXS", "Q8_0", "BF16"):
        x = whole_numbers(rng, 130, 256)
        check_everywhere(random_tensor(type_name, (20, 256)), x, pools, (*range(1, 14), 64, 65))


@pytest.mark.parametrize("type_name", ["Q2_0", "Q4_K", "F32", "IQ2_KS", "IQ4_KT"])
def test_each_lane_may_take_a_long_run_of_rows(type_name, pools, rng):
    check_everywhere(random_tensor(type_name, (1109, 256)), whole_numbers(rng, 5, 256), pools)


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_random_bytes_reach_every_code_grid_entry_and_sign(type_name, pools, rng):
    """100,000 runs of eight weights, for grids of at most 2,048 entries and 256 signs."""
    format = FORMATS[type_name]
    count = 8 * 100_000 // format.block_weights
    size = format.row_bytes(format.block_weights)
    blocks = tame_blocks(rng.integers(0, 256, (4 * count, size), np.uint8), type_name)
    per_row = 256 // format.block_weights
    assert len(blocks) >= count
    tensor = Tensor(blocks[: count // per_row * per_row], type_name, (count // per_row, 256))
    # These types' weights have more bits than a float32.
    rounding = 2**-22 if format.row_header_bytes == 4 or type_name == "IQ6_K" else 0
    assert np.allclose(tensor.dequantize(), reference.dequantize(tensor), rtol=rounding, atol=0)
    check_everywhere(tensor, whole_numbers(rng, 3, 256), pools, (1, 2))


@pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
def test_extreme_codes_with_activations_of_one_sign_do_not_saturate(type_name, pools):
    """Blocks of one repeated byte, and of two, where one stretch holds the signs or scales."""
    format = FORMATS[type_name]
    size = format.row_bytes(format.block_weights)
    cuts = (
        np.arange(size)
        < np.array([0, 2, 4, size // 3, size // 2, 66, 74, size - 4, size - 2])[:, None]
    )
    fills = np.arange(256, dtype=np.uint8)[:, None, None]
    mixed = [
        np.where(mask, other, fills) for mask in (cuts, ~cuts) for other in (0x3C, 0x3F, 0xBF, 0x7B)
    ]
    blocks = tame_blocks(np.concatenate(mixed).reshape(-1, size).astype(np.uint8), type_name)
    values = reference.dequantize(Tensor(blocks, type_name, (len(blocks), format.block_weights)))
    x = np.full((3, format.block_weights), 127, np.float32) * np.float32([[1], [-1], [1]])
    x[2] *= np.sign(values[np.abs(values).sum(axis=1).argmax()] + 1e-30)
    check_everywhere(Tensor(blocks, type_name, values.shape), x, pools, (1, 2))


@pytest.mark.parametrize("type_name", ["F16", "BF16", "F8_E4M3", "MXFP4", "NVFP4"])
def test_every_float_encoding_dequantises_exactly(type_name):
    size = FORMATS[type_name].block_bytes
    packed = np.arange(1 << 16, dtype=np.uint16)
    if size > 2:
        packed = np.full((256, size), 0x91, np.uint8)
        packed[:, 0] = np.arange(256)
    tensor = Tensor(
        packed, type_name, (256, packed.nbytes // 256 // size * FORMATS[type_name].block_weights)
    )
    with np.errstate(all="ignore"):
        assert np.array_equal(tensor.dequantize(), reference.dequantize(tensor), equal_nan=True)


def test_q2_0_and_q1_0_bit_order():
    scale = np.float16(0.5).tobytes()
    two_bit = Tensor(scale + bytes([0b11100100] * 16), "Q2_0", (64,))
    assert two_bit.dequantize().tolist() == [-0.5, 0, 0.5, 1] * 16
    one_bit = Tensor(scale + bytes([0b00000101] * 16), "Q1_0", (128,))
    assert one_bit.dequantize().tolist() == [0.5, -0.5, 0.5, *[-0.5] * 5] * 16


@linux_only
@every_type
def test_nothing_outside_the_weights_or_activations_is_read(type_name, pools):
    def between_guard_pages(data, at_end):
        size = -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
        region = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
        for offset in (0, size + mmap.PAGESIZE):
            page = ctypes.c_void_p(region.ctypes.data + offset)
            assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0
        inside = region[mmap.PAGESIZE + (size - len(data)) * at_end :][: len(data)]
        inside[:] = np.frombuffer(data, np.uint8)
        return inside

    width = 19 if type_name in FLOAT_TYPES else FORMATS[type_name].block_weights
    for rows, at_end in ((1, True), (16, True), (37, True), (37, False)):
        tensor, x = random_tensor(type_name, (rows, width)), tokens(3, width)
        guarded = Tensor(
            between_guard_pages(tensor.packed.tobytes(), at_end), type_name, tensor.shape
        )
        guarded_x = between_guard_pages(x.tobytes(), at_end).view(np.float32).reshape(x.shape)
        assert same_bits(guarded.dequantize(), tensor.dequantize())
        for pool in pools:
            for n in (1, 2, 3):
                assert same_bits(matmul(guarded, guarded_x[-n:], pool=pool), matmul(tensor, x[-n:]))


@pytest.mark.parametrize("type_name", ["Q2_0", "Q4_K", "Q8_0", "F16"])
def test_huge_tiny_and_zero_activation_groups_stay_accurate(type_name, pools, rng):
    sizes = np.float32(2) ** np.float32([[100], [20], [-30], [-100], [0], [0]])
    x = whole_numbers(rng, 6, 256) * sizes
    x[4], x[5, 32:96] = 0, 0
    check_everywhere(random_tensor(type_name, (9, 256)), x, pools)


@pytest.mark.parametrize("type_name", ["Q2_0", "Q4_K", "F32"])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_nan_or_infinity_makes_only_its_own_token_nan(type_name, poison, pools):
    tensor, x = random_tensor(type_name, (21, 256)), tokens(3, 256)
    expected = matmul(tensor, x)
    x[1, 77], expected[1] = poison, np.nan
    for pool in pools:
        assert same_bits(matmul(tensor, x, pool=pool), expected)
        assert same_bits(matmul(tensor, x[1], pool=pool), expected[1])


@pytest.mark.parametrize("type_name", FLOAT_TYPES)
def test_float_weights_stay_within_1e_5(type_name):
    tensor, x = random_tensor(type_name, (16, 14336)), tokens(4, 14336)
    assert reference.relative_error(matmul(tensor, x), x @ reference.dequantize(tensor).T) < 1e-5
