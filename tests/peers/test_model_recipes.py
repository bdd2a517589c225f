"""What users do with a model from a GGUF: train adapters, study and prune experts, and chat."""

import copy
import io
import json
import re
import runpy

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("llama_cpp")
pytest.importorskip("peft")

import peft
import torch

import moe_cpu
from moe_cpu.cli import main
from moe_cpu.integrations.transformers import (
    count_experts,
    from_pretrained,
    load_tokenizer,
    mask_experts,
    steer_experts,
)
from moe_cpu.integrations.transformers.conversation import Conversation
from tests.peers.converter import TOKENS, converted
from tests.peers.tiny_models import PROMPTS, error_of
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:Could not find a config file")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """The stock model and its GGUF."""
    return converted(tmp_path_factory.mktemp("qwen"), "qwen2_moe")


def train(model, targets=("q_proj", "v_proj", "o_proj", "shared_expert_gate", "lm_head")):
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model,
        peft.LoraConfig(target_modules=targets if isinstance(targets, str) else list(targets)),
    ).train()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    losses = []
    for _ in range(3):
        loss = model(PROMPTS, labels=PROMPTS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.eval(), losses


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_trains_as_on_the_stock_model_and_saves_and_reloads(qwen, tmp_path, checkpointing):
    base = from_pretrained(qwen[1])
    if checkpointing:
        base.activation_checkpointing_enable()
    (stock, expected), (model, losses) = train(copy.deepcopy(qwen[0])), train(base)
    assert losses == pytest.approx(expected, rel=1e-4)
    assert losses[-1] < 0.99 * losses[0]
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    reloaded = peft.PeftModel.from_pretrained(from_pretrained(qwen[1]), tmp_path)
    on_floats = peft.PeftModel.from_pretrained(copy.deepcopy(qwen[0]), tmp_path)
    with torch.no_grad():
        for other in (model, reloaded, on_floats):
            assert error_of(other(PROMPTS).logits, stock(PROMPTS).logits) < 1e-3
    with pytest.raises(RuntimeError, match="read-only"):
        reloaded.merge_and_unload()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_adapter_on_every_linear_layer_reloads_and_one_on_experts_is_refused(qwen, tmp_path):
    model, losses = train(from_pretrained(qwen[1]), "all-linear")
    assert losses[-1] < 0.99 * losses[0]
    assert model.get_decoder().layers[0].mlp.shared_expert.up_proj.lora_B.default.weight.any()
    model.save_pretrained(tmp_path / "ours")
    reloaded = peft.PeftModel.from_pretrained(from_pretrained(qwen[1]), tmp_path / "ours")
    assert error_of(reloaded(PROMPTS).logits, model(PROMPTS).logits) < 1e-5
    train(copy.deepcopy(qwen[0]), "all-linear")[0].save_pretrained(tmp_path / "stock")
    with pytest.raises(NotImplementedError, match="packed experts take no adapter"):
        peft.PeftModel.from_pretrained(from_pretrained(qwen[1]), tmp_path / "stock")


def test_transformers_own_adapter_methods_save_the_adapter_alone(qwen, tmp_path):
    model = from_pretrained(qwen[1])
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["adapter_model.safetensors"]
    reloaded = from_pretrained(qwen[1])
    reloaded.load_adapter(tmp_path)
    assert error_of(reloaded(PROMPTS).logits, model(PROMPTS).logits) < 1e-5


def test_a_whole_matrix_trains_only_once_it_is_unpacked(qwen):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    with pytest.raises(RuntimeError, match="unpacked"):
        peft.get_peft_model(from_pretrained(qwen[1]), config)
    model = from_pretrained(qwen[1])
    model.lm_head = model.lm_head.unpacked()
    peft.get_peft_model(model, config)(PROMPTS, labels=PROMPTS).loss.backward()
    assert model.lm_head.modules_to_save.default.weight.grad.any()


def test_prompt_tuning_gets_the_float_models_gradient_with_an_unpacked_embedding(qwen):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    packed, gradients = from_pretrained(qwen[1]), []
    packed.set_input_embeddings(packed.get_input_embeddings().unpacked())
    for model in (packed, copy.deepcopy(qwen[0])):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(model, config)
        tuned(PROMPTS, labels=PROMPTS).loss.backward()
        gradients.append(tuned.prompt_encoder.default.embedding.weight.grad)
    assert error_of(*gradients) < 1e-4


def test_a_router_that_is_unfrozen_gets_its_gradient(qwen):
    gradients = []
    for model in (copy.deepcopy(qwen[0]), from_pretrained(qwen[1])):
        weight = model.model.layers[0].mlp.gate.weight.requires_grad_()
        gradients += torch.autograd.grad(model(PROMPTS, labels=PROMPTS).loss, weight)
    assert error_of(*gradients) < 1e-3


def test_counts_are_the_stock_routers_choices(qwen):
    model = from_pretrained(qwen[1])
    with count_experts(model) as counts:
        model(PROMPTS[:1])
        model(PROMPTS[1:])
    model(PROMPTS)
    for index, logits in enumerate(qwen[0](PROMPTS, output_router_logits=True).router_logits):
        assert torch.equal(counts[index], logits.topk(3).indices.flatten().bincount(minlength=8))


def test_steering_shifts_the_routers_logits(tmp_path):
    stock, path = converted(tmp_path, "gpt_oss")
    model = from_pretrained(path)
    before = model(PROMPTS).logits
    stock.model.layers[1].mlp.router.bias[[2, 5]] += torch.tensor([3, -1.5])
    with steer_experts(model, {1: {2: 1, 5: -1.5}}), steer_experts(model, {1: {2: 2}}):
        assert error_of(model(PROMPTS).logits, stock(PROMPTS).logits) < 1e-4
    assert error_of(before, stock(PROMPTS).logits) > 1e-2
    for shifts, cause in [
        ({0: {1: 1}, 2: {}}, "layer 2 is not"),
        ({0: {-1: 1}}, "0 to 7, not -1"),
        ({0: {1: torch.nan}}, "finite"),
        ({0: dict.fromkeys(range(6), -torch.inf)}, "needs 3 experts, and 2 are left"),
    ]:
        with pytest.raises(ValueError, match=cause), steer_experts(model, shifts):
            pass
    assert torch.equal(model(PROMPTS).logits, before)


@pytest.mark.parametrize("model_type", ["qwen2_moe", "glm4_moe"])
def test_a_pruned_file_loads_and_is_the_model_with_those_experts_masked(tmp_path, model_type):
    _, path = converted(tmp_path, model_type, {"n_group": 1, "topk_group": 1})
    model, file = from_pretrained(path), moe_cpu.load(path)
    moe_cpu.prune_experts(file, tmp_path / "pruned.gguf", [0, 3, 4, 6])
    pruned = from_pretrained(tmp_path / "pruned.gguf")
    with mask_experts(model, dict.fromkeys(file.layers, (1, 2, 5, 7))):
        assert error_of(model(PROMPTS).logits, pruned(PROMPTS).logits) < 1e-4
    assert error_of(model(PROMPTS).logits, pruned(PROMPTS).logits) > 1e-2
    assert len(load_tokenizer(tmp_path / "pruned.gguf")) == len(TOKENS)


def test_the_recipes_in_the_docs_run(qwen, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("Agg")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.gguf").symlink_to(qwen[1])
    (tmp_path / "text.txt").write_text("The river leaves the mountains in late spring.")
    names = {}
    for source in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text(), re.S
    ):
        if "ibm-granite" not in source and "gguf_file" not in source:
            exec(source, names)
    assert from_pretrained("pruned.gguf").config.num_experts == 6
    assert {"experts.png", "adapter"} <= {path.name for path in tmp_path.iterdir()}


def test_a_conversation_reuses_its_cache_without_changing_its_answers(qwen):
    model, tokenizer = from_pretrained(qwen[1]), load_tokenizer(qwen[1])
    # Letters alone, since the bytes of a random model do not survive being made text.
    model.generation_config.suppress_tokens = [
        id for id, token in enumerate(TOKENS) if token not in tuple("abcdefg")
    ]
    conversation, shown = Conversation(model, tokenizer, "Be brief."), []
    for question in ("One?", "Two?"):
        answer = conversation.ask(question, shown.append, 5)
    ids = tokenizer.apply_chat_template(
        conversation.messages[:-1], add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**ids, max_new_tokens=5)[0, -5:]
    assert answer.text == tokenizer.decode(expected) == "".join(shown[5:])
    assert conversation.speeds()["prompt_tokens"] == ids.input_ids.numel() - 4

    def interrupt(text):
        raise KeyboardInterrupt

    assert conversation.ask("Three?", interrupt, 5)[1:] == (1, True)
    assert conversation.ask("Four?", shown.append, 5).tokens == 5
    model.config.max_position_embeddings = 50
    with pytest.raises(ValueError, match="context is 50"):
        conversation.ask("Five?", shown.append, 5)


def test_the_chat_command_streams_safe_text_and_reports_its_speed(qwen, monkeypatch, capsys):
    def chat(*options):
        monkeypatch.setattr(
            "sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi \xff\n\nMore\n"), "utf-8")
        )
        assert main(["chat", str(qwen[1]), "--tokens", "30", *options]) == 0
        return capsys.readouterr().out

    messages = json.loads(chat("--json"))["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant"] * 2
    torch.manual_seed(0)
    text = chat("--temperature", "100")
    assert re.search(r"\\x[01]", text)
    assert not re.search("[\0-\x08\x0b-\x1f]", text)
    assert re.search(r"Decode: \d+ tokens, [\d.]+ tokens/s\n$", text)


def test_the_examples_take_any_model_and_leave_no_file(qwen, tmp_path, monkeypatch, capsys):
    def run(example, *arguments):
        monkeypatch.setattr("sys.argv", [example, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / example))
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    load_tokenizer(qwen[1]).save_pretrained(qwen[1].parent)
    for model in (qwen[1], qwen[1].parent):
        assert "decode: " in run("generate.py", "Hi", "--model", model, "--tokens", 4)
    first, *_, last = map(
        float, re.findall(r"loss ([\d.]+)", run("finetune.py", qwen[1], "--steps", 3))
    )
    assert last < first
    assert not list(tmp_path.iterdir())
