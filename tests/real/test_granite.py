"""Granite 3.1 1B-A400M, on its own hidden states."""

import contextlib
import json
import re

import numpy as np
import pytest

import moe_cpu
from moe_cpu.bench import ggml
from moe_cpu.testing import reference
from tests.real import granite
from tests.support import python, script

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def stock():
    """The perplexity of transformers in float32, and each block's input and output."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(granite.NAME, dtype=torch.float32)
    blocks = []
    for layer in model.model.layers:
        layer.block_sparse_moe.register_forward_hook(
            lambda _, x, y: blocks.append((x[0][0].numpy(), y[0].numpy()))
        )
    return granite.perplexity(model), blocks


def test_all_layers_at_bf16_match_transformers(stock):
    model = moe_cpu.load(granite.gguf_path("BF16"))
    assert len(model.layers) == 24
    for layer, (x, y) in zip(model.layers.values(), stock[1], strict=True):
        assert np.median(np.linalg.norm(layer(x) - y, axis=1) / np.linalg.norm(y, axis=1)) < 1e-3


@pytest.mark.parametrize(("file_type", "types"), [("Q2_0", {"Q2_0"}), ("Q4_K_M", {"Q4_K", "Q6_K"})])
def test_our_error_is_at_most_1_1_times_llama_cpps(stock, file_type, types):
    model, seen = moe_cpu.load(granite.gguf_path(file_type)), set()
    for layer, (x, _) in zip(model.layers.values(), stock[1], strict=True):
        # The first token's activations are so large that they would be all that is measured.
        inputs = x[1:], *layer.route(x[1:])
        tensors = [projection.weight for projection in layer.experts.projections]
        exact = reference.run_experts(layer.experts, *inputs)
        with contextlib.closing(ggml.GgmlExperts(tensors, 2)) as peer:
            theirs = reference.relative_error(peer(*inputs), exact)
        assert reference.relative_error(layer(x[1:]), exact) <= 1.1 * theirs < 0.1
        assert np.isfinite(layer(x[0])).all()
        seen |= {tensor.type for tensor in tensors}
    assert seen == types


@pytest.mark.parametrize("file_type", ["Q2_0", "Q4_K_M"])
def test_the_commands_run_it(file_type):
    path = granite.gguf_path(file_type)
    assert (
        json.loads(python("-m", "moe_cpu", "run", path, "--json").stdout)["relative_error"] < 0.03
    )
    assert python("-m", "moe_cpu", "verify", path).returncode == 0


def test_q4_k_m_experts_keep_the_perplexity_and_float_experts_are_never_loaded(stock):
    process = script(
        """
        import torch
        from moe_cpu.integrations.transformers import from_pretrained
        from tests.real import granite
        model = from_pretrained(granite.NAME, experts=sys.argv[1], dtype=torch.float32)
        assert memory_bytes("VmHWM") < 2e9  # the float experts alone are 4.8 GB
        print(granite.perplexity(model))
        """,
        granite.gguf_path("Q4_K_M"),
    )
    assert float(process.stdout) == pytest.approx(stock[0], rel=0.05)


def test_the_gguf_alone_has_llama_cpps_perplexity_in_little_memory():
    process = script(
        """
        from benchmarks import transformers_model as engines
        from tests.real import granite
        path = granite.gguf_path("Q4_K_M")
        for kind in (engines.Transformers, engines.LlamaCpp):
            engines.start(kind, path)
            if kind is engines.Transformers:
                assert 1e6 * engines.turn("generate")["private"] < path.stat().st_size / 4
            print(engines.perplexity(granite.windows(4))["perplexity"])
        """
    )
    ours, theirs = map(float, process.stdout.split())
    assert 0.97 < ours / theirs < 1.01  # on so short a text, either may be a little ahead


def test_the_files_tokenizer_is_the_checkpoints():
    import transformers

    from moe_cpu.integrations.transformers import load_tokenizer

    ours = load_tokenizer(granite.gguf_path("Q4_K_M"))
    theirs = transformers.AutoTokenizer.from_pretrained(granite.NAME)
    messages = [{"role": "user", "content": f"{granite.TEXT} In 1984,  naïve 🙂\n\t<|endoftext|>"}]
    ids = ours.apply_chat_template(messages).input_ids
    assert ids == theirs.apply_chat_template(messages).input_ids
    assert ours.decode(ids) == theirs.decode(ids)
    assert len(ours) == len(theirs)


def test_a_chat_remembers_its_earlier_turns():
    questions = "What is the capital of France?\nWhich river runs through that city?\n"
    command = ["-m", "moe_cpu", "chat", granite.gguf_path("Q4_K_M"), "--tokens", 40]
    process = python(*command, input=questions)
    assert process.returncode == 0, process.stderr
    assert re.search(r"Paris.*Seine.*tokens/s", process.stdout, re.S)


def test_the_finetuning_example_lowers_the_loss():
    process = python("examples/finetune.py", granite.gguf_path("Q4_K_M"), "--steps", 6)
    assert process.returncode == 0, process.stderr
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", process.stdout))
    assert last < first / 3
