"""Whole tiny models in a llama.cpp program, under `moe-cpu exec` and on their own."""

import numpy as np
import pytest

pytest.importorskip("llama_cpp")

import moe_cpu
from moe_cpu.testing.reference import relative_error
from tests.peers import llama_models
from tests.support import same_bits, script

TOKENS = 5 * np.arange(46) % llama_models.VOCABULARY
CLOSE = 1e-2  # ggml's GELU, and its attention in API 2, round to float16
PROFILE = {"MOE_CPU_PROFILE": "1"}


@pytest.fixture(scope="session")
def every_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [llama_models.write_model(folder / f"{a}.gguf", a) for a in llama_models.VERIFIED]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return llama_models.write_model(tmp_path_factory.mktemp("model") / "a.gguf", "qwen3moe")


def test_every_architecture_gives_the_stock_logits(build, decode, every_model):
    stock = decode(every_model, TOKENS, ours=False, ISOLATE="1").results
    assert len(stock) >= {2: 35, 3: 70}[build.api]
    for fuse in "01":
        ours = decode(list(stock), TOKENS, MOE_CPU_FUSE=fuse, **PROFILE)
        assert ours.has_run("gate_up") == (fuse == "1")
        assert not ours.has_run("MUL_MAT_ID")
        apart = [p for p in stock if not relative_error(ours.results[p], stock[p]) < CLOSE]
        assert len(apart) <= 3
        for path in apart:  # rounding may have tipped a near tie in a router, so try other tokens
            again = (decode([path], TOKENS[:12], on, MOE_CPU_FUSE=fuse) for on in (True, False))
            assert relative_error(*(outcome.results[path] for outcome in again)) < CLOSE, path.stem


def test_no_setting_changes_a_bit(decode, model):
    expected = decode([model], TOKENS, **PROFILE)
    assert expected.has_run("attend")
    assert not any(map(expected.has_run, ["FLASH_ATTN_EXT", "MUL_MAT", "GLU"]))
    isa = moe_cpu.available_isas()[-1]
    for variables in (
        {"THREADS": "3", "NO_MMAP": "1", "MOE_CPU_NT_GUARD": "0"},
        {"THREADS": "3", "MOE_CPU_THREADS": "2", "MOE_CPU_ISA": isa},
    ):
        outcome = decode([model], TOKENS, **variables)
        assert same_bits(outcome.results[model], expected.results[model])
    assert f"with the {isa} kernels" in outcome.log


def test_attention_can_be_left_to_ggml(decode, model):
    outcome = decode([model], TOKENS, MOE_CPU_ATTENTION="0", **PROFILE)
    assert outcome.has_run("FLASH_ATTN_EXT")
    assert not outcome.has_run("attend")


def test_a_cancelled_batch_can_be_run_again(decode, model):
    outcome = decode([model], TOKENS, CANCEL="20", THREADS="2")
    assert "cancelled" in outcome.log
    assert same_bits(outcome.results[model], decode([model], TOKENS).results[model])


def test_a_lora_adapter_on_experts_and_attention(decode, model, tmp_path, rng):
    tensors = {}
    for name in ("ffn_up_exps", "ffn_down_exps", "attn_q"):
        *experts, rows, width = moe_cpu.load(model).tensors[f"blk.1.{name}.weight"].shape
        for half, shape in {"a": (*experts, 4, width), "b": (*experts, rows, 4)}.items():
            values = rng.standard_normal(shape) / 4
            tensors[f"blk.1.{name}.weight.lora_{half}"] = moe_cpu.quantize(values, "F32")
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 4.0}
    moe_cpu.write_gguf(adapter := tmp_path / "lora.gguf", "qwen3moe", keys, tensors)
    ours, stock = (decode([model], TOKENS, on, LORA=str(adapter)).results for on in (True, False))
    assert relative_error(ours[model], stock[model]) < CLOSE
    assert relative_error(ours[model], decode([model], TOKENS).results[model]) > 10 * CLOSE


def test_experts_on_the_cpu_beside_a_gpu(build, decode, model):
    """Mesa's Vulkan device, which runs on the CPU, stands in for the GPU."""
    if not (build.lib / "libggml-vulkan.so").exists():
        pytest.skip("this build has no Vulkan backend")
    variables = {"GPU": "1", "GGML_VK_VISIBLE_DEVICES": "0", "VERBOSE": "1"} | PROFILE
    outcome = decode([model], TOKENS, **variables)
    assert "Vulkan0 model buffer" in outcome.log
    assert outcome.has_run("gate_up") or outcome.has_run("project")
    assert not any(map(outcome.has_run, ["attend", "MUL_MAT_ID"]))
    stock = decode([model], TOKENS, ours=False).results[model]
    assert relative_error(outcome.results[model], stock) < 10 * CLOSE


def test_register_serves_later_models_without_a_repacked_copy(tmp_path):
    process = script(
        """
        import llama_cpp
        from moe_cpu.bench.llama import Context
        from moe_cpu.integrations.llama_cpp import register
        write_whole_model(path := Path(sys.argv[1]), "Q4_0", layers=1)

        def load_and_step():
            before, context = memory_bytes("RssAnon"), Context(path, 2, 256)
            logits = context.step([1, 2, 3]).copy()
            return context, logits, memory_bytes("RssAnon") - before

        stock, expected, repacked = load_and_step()
        assert register() and register()
        _, logits, private = load_and_step()
        assert 0 < np.linalg.norm(logits - expected) < 0.05 * np.linalg.norm(expected)
        assert private < 100e6 and (repacked > 300e6 or "avx2" not in moe_cpu.available_isas())

        # A new context of the model that was repacked must leave those weights to ggml.
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads_batch = 256, 2
        stock.context = llama_cpp.llama_init_from_model(stock.model, settings)
        assert np.linalg.norm(stock.step([1, 2, 3]) - expected) < 0.05 * np.linalg.norm(expected)
        """,
        tmp_path / "model.gguf",
    )
    assert process.stderr.count("moe_cpu: active") == 1
