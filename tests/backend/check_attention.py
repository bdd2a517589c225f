"""FLASH_ATTN_EXT against float64 and ggml. test_builds.py runs this, once for each ISA."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import pytest

import moe_cpu
from moe_cpu.testing.reference import relative_error
from tests.backend.graphs import OURS, STOCK, Graph, call
from tests.fingerprint import floats
from tests.support import same_bits


@dataclass(frozen=True)
class Form:
    tokens: int = 3
    positions: int = 600
    key_width: int = 64
    value_width: int = 64
    heads: int = 8
    cache_heads: int = 2
    sequences: int = 1
    types: tuple = ("F16", "F16")
    mask: str | None = "causal"
    sinks: bool = False
    soft_cap: float = 0
    scale: float = 0.2
    alibi: float = 0
    values_in_keys: bool = False


def mask_of(form):
    """(sequences, heads, tokens, positions)"""
    distance = (
        np.arange(form.tokens)[:, None] + form.positions - form.tokens - np.arange(form.positions)
    )
    if form.mask == "random":
        values = floats("mask", form.sequences, form.heads, form.tokens, form.positions)
        return np.where(values > 1, -np.inf, values).astype(np.float16)
    seen = distance >= 0
    if form.mask == "window":
        seen &= distance < 100
    if form.mask == "slots":  # tokens see different stretches, and the second sees nothing
        seen = np.arange(form.positions) // 150 % 3 == np.arange(form.tokens)[:, None] % 3
        seen[1] = False
    return np.where(seen, 0, -np.inf).astype(np.float16)[None, None]


def inputs_of(form):
    """The cache is laid out as in llama.cpp: a row holds all the heads of one position."""
    rows = form.sequences, form.positions, form.cache_heads
    keys = moe_cpu.quantize(floats("keys", *rows, form.key_width), form.types[0])
    values = moe_cpu.quantize(floats("values", *rows, form.value_width), form.types[1])
    q = floats("queries", form.sequences, form.tokens, form.heads, form.key_width)
    sinks = 3 * floats("sinks", form.heads) if form.sinks else None
    return q, keys, values, mask_of(form) if form.mask else None, sinks


def exact_attention(form, q, keys, values, mask, sinks):
    keys = keys.dequantize().astype(float)
    values = keys[..., : form.value_width] if form.values_in_keys else values.dequantize()
    keys, values = (rows.repeat(form.heads // form.cache_heads, 2) for rows in (keys, values))
    scores = float(np.float32(form.scale)) * (q.swapaxes(1, 2) @ keys.transpose(0, 2, 3, 1))
    if form.soft_cap:
        scores = form.soft_cap * np.tanh(scores / form.soft_cap)
    scores = scores if mask is None else scores + mask
    sinks = -np.inf if sinks is None else sinks[:, None, None]
    peaks = np.maximum(scores.max(axis=-1, keepdims=True, initial=-1e300), sinks)
    weights = np.exp(scores - peaks)
    totals = weights.sum(axis=-1, keepdims=True) + np.exp(sinks - peaks)
    return (weights / np.maximum(totals, 1e-300) @ values.swapaxes(1, 2)).swapaxes(1, 2).ravel()


def attend(form, q, keys, values, mask, sinks, backends):
    graph = Graph()
    k, v = graph.weight(keys), graph.weight(values)
    if form.values_in_keys:
        sizes = form.value_width, form.cache_heads, form.positions, form.sequences
        v = graph.view_4d(k, *sizes, *keys.packed.strides[2::-1], 0)
    q, k, v = (graph.permute(node, 0, 2, 1, 3) for node in (graph.input(q), k, v))
    settings = float(form.scale), float(form.alibi), float(form.soft_cap)
    node = graph.flash_attn_ext(q, k, v, None if mask is None else graph.input(mask), *settings)
    if sinks is not None:
        call("flash_attn_ext_add_sinks", node, graph.input(sinks))
    return [graph.compute([node], backend)[0] for backend in backends]


CHANGES = [
    {},
    {"positions": 1, "tokens": 1},
    {"positions": 113, "mask": None},
    {"positions": 4700, "heads": 2},
    *({"key_width": width, "value_width": width} for width in (40, 72, 80, 96, 128, 256)),
    {"key_width": 192, "value_width": 128},
    {"key_width": 576, "value_width": 512, "cache_heads": 1, "values_in_keys": True},
    *({"types": (name, name)} for name in ("BF16", "Q8_0", "Q4_0")),
    {"types": ("Q8_0", "Q4_0"), "positions": 131},
    {"heads": 5, "cache_heads": 5},
    {"heads": 14, "tokens": 1},
    {"heads": 12, "cache_heads": 1},
    {"sequences": 3, "mask": "random"},
    {"sequences": 2},
    {"mask": "window", "sinks": True},
    {"mask": "slots"},
    {"mask": "slots", "sinks": True},
    {"soft_cap": 30},
    {"soft_cap": 2},
    {"scale": 300},
]
FORMS = [replace(Form(tokens=n), **changes) for changes in CHANGES for n in (3, 70)]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{CHANGES[FORMS.index(form) // 2]}")
def test_the_error_is_no_larger_than_ggmls(form):
    """Where ggml rounds nothing to float16, both are at the level of float32's own rounding."""
    inputs = inputs_of(form)
    exact = exact_attention(form, *inputs)
    stock, one, several = attend(form, *inputs, [STOCK, *OURS.values()])
    ggmls = relative_error(stock, exact)
    rounding = 5e-7 * max(1, form.scale * form.key_width**0.5)
    assert relative_error(one, exact) <= min(2 * rounding, max(1.1 * ggmls, rounding / 2))
    assert same_bits(one, several)
    assert form.positions == 1 or not same_bits(one, stock)


def test_a_token_has_the_same_bits_alone_as_in_a_prompt():
    form = Form(tokens=150, positions=1200, sinks=True)
    q, keys, values, mask, sinks = inputs_of(form)
    (prompt,) = attend(form, q, keys, values, mask, sinks, [OURS[3]])
    for part in (np.s_[:1], np.s_[77:81], np.s_[149:]):
        (alone,) = attend(form, q[:, part], keys, values, mask[:, :, part], sinks, [OURS[1]])
        assert same_bits(alone, prompt.reshape(150, -1)[part].ravel())


def test_a_nan_in_the_cache_reaches_only_the_tokens_that_see_it():
    form = Form(tokens=6, mask="slots")
    q, keys, values, mask, _ = inputs_of(form)
    (clean,) = attend(form, q, keys, values, mask, None, [OURS[3]])
    keys.packed.view("f2")[0, 151], values.packed.view("f2")[0, 152] = np.nan, np.inf
    (poisoned,) = attend(form, q, keys, values, mask, None, [OURS[3]])
    clean, poisoned = clean.reshape(6, -1), poisoned.reshape(6, -1)
    assert np.isnan(poisoned[4]).all()
    assert same_bits(np.delete(poisoned, 4, 0), np.delete(clean, 4, 0))


@pytest.mark.parametrize("changes", [{"alibi": 8}, {"types": ("F32", "F32")}])
def test_other_forms_are_left_to_ggml(changes):
    form = Form(**changes)
    assert same_bits(*attend(form, *inputs_of(form), [STOCK, OURS[1]]))


def test_the_bits_are_the_pinned_ones():
    digest = hashlib.sha256()
    for form in (*FORMS[:34:4], Form(70, soft_cap=2, sinks=True, types=("Q4_0", "BF16"))):
        digest.update(attend(form, *inputs_of(form), [OURS[3]])[0])
    assert digest.hexdigest() == "8404b811fadf466bb485494061ddad7ed4f6ea12d1e61484e84d5a0383e34d42"
