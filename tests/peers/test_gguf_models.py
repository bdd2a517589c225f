"""`from_pretrained("model.gguf")` on tiny checkpoints that llama.cpp's converter has written."""

import copy
import functools
import pickle
import sys

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("llama_cpp")

import torch

import moe_cpu
from moe_cpu import ModelError
from moe_cpu.integrations.pack import pack
from moe_cpu.integrations.transformers import from_pretrained, load_tokenizer
from tests.peers.converter import TOKENS, convert, converted
from tests.peers.tiny_models import PROMPTS, error_of

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
ROTARY = {"rope_type": "default", "rope_theta": 500.0}
MROPE = ROTARY | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}
QWEN4 = {"rope_parameters": MROPE, "output_gate_type": "sigmoid"}
NGRAMS = {
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 2,
    "seed": 7,
}
# By name: the model type, its settings, and the converter's options.
CASES = {
    "granite": ("granitemoe", GRANITE | GROUPED | {"tie_word_embeddings": True}, {}),
    "granite, shared, fused": (
        "granitemoeshared",
        GRANITE | GROUPED | {"attention_bias": True},
        {"fuse_qkv": True},
    ),
    "mixtral": ("mixtral", GROUPED | {"head_dim": 64}, {}),
    "olmoe": ("olmoe", {"rope_parameters": ROTARY | {"rope_type": "linear", "factor": 2.0}}, {}),
    "qwen2": ("qwen2_moe", GROUPED, {}),
    "qwen3": ("qwen3_moe", GROUPED | {"head_dim": 64, "rope_parameters": ROTARY | YARN}, {}),
    "qwen3, fused": ("qwen3_moe", GROUPED, {"fuse_qkv": True}),
    "qwen3-next": ("qwen3_next", {"linear_value_head_dim": 64}, {"fuse_gate_up_exps": True}),
    "qwen3.5": ("qwen3_5_moe", {"rope_parameters": MROPE, "linear_num_value_heads": 6}, {}),
    "qwen3.8": (
        "qwen4_exp",
        NGRAMS | QWEN4,
        {},
    ),
    "qwen3.8, dense": ("qwen4_exp", QWEN4 | {"indexer_budget": 16}, {}),
    "gpt-oss": ("gpt_oss", GROUPED | {"sliding_window": 3}, {}),
    "glm-4.5": ("glm4_moe", GROUPED | {"use_qk_norm": True, "attention_bias": True}, {}),
    "deepseek-v3": (
        "deepseek_v3",
        {
            "scoring_func": "sigmoid",
            "n_shared_experts": 2,
            "v_head_dim": 64,
            "rope_parameters": ROTARY | YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
        },
        {},
    ),
    "deepseek-v2": ("deepseek_v2", {"q_lora_rank": None, "n_group": 1, "topk_group": 1}, {}),
    "minimax-m2": ("minimax_m2", GROUPED | {"scoring_func": "sigmoid", "rotary_dim": 64}, {}),
}
GREEDY = {
    "attention_mask": PROMPTS != 0,
    "max_new_tokens": 4,
    "do_sample": False,
    "eos_token_id": None,
}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Gives a case's stock model and its GGUF, which are made once."""

    @functools.cache
    def make(name):
        model_type, settings, options = CASES[name]
        folder = tmp_path_factory.mktemp("model")
        stock, path = converted(folder, model_type, settings, **options)
        if name == "qwen3.8":  # the converter knows sparse layers only by an older name
            path = changed(
                path, folder / "sparse.gguf", {"qwen4exp.attention.compress_ratios": [0, 2]}
            )
        return stock, path

    return make


def changed(source, target, keys=None, tensors=None):
    """A copy of a GGUF. None removes a key or a tensor."""
    with moe_cpu.load(source) as model:
        keys, tensors = (
            {name: value for name, value in (dict(old) | (new or {})).items() if value is not None}
            for old, new in ((model.metadata, keys), (model.tensors, tensors))
        )
        moe_cpu.write_gguf(target, keys["general.architecture"], keys, tensors)
    return target


@pytest.mark.parametrize("name", CASES)
def test_the_model_is_the_stock_one(case, name):
    stock, path = case(name)
    model = from_pretrained(path)
    assert type(model) is type(stock)
    assert list(dict(model.named_modules())) == [
        key for key, _ in stock.named_modules() if ".experts." not in key
    ]
    assert error_of(model(PROMPTS).logits, stock(PROMPTS).logits) < 1e-4
    assert torch.equal(model.generate(PROMPTS, **GREEDY), stock.generate(PROMPTS, **GREEDY))
    step = model(PROMPTS[:, 5:], cache=model(PROMPTS[:, :5]).cache).logits
    assert error_of(step, stock(PROMPTS).logits[:, 5:]) < 1e-4
    for key, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            assert not isinstance(module.weight, torch.nn.Parameter)
            assert torch.equal(module.weight, stock.get_submodule(key).weight)


@pytest.mark.parametrize("name", CASES)
def test_gradients_and_router_logits_are_the_stock_ones(case, name):
    results = []
    for model in (case(name)[0], from_pretrained(case(name)[1])):
        embedded = []
        hook = model.get_input_embeddings().register_forward_hook(
            lambda _, ids, y, embedded=embedded: embedded.append(y.requires_grad_())
        )
        with hook:
            output = model(PROMPTS[:1], labels=PROMPTS[:1], output_router_logits=True)
        (gradient,) = torch.autograd.grad(output.loss, embedded)
        results.append((gradient, torch.stack(output.router_logits)))
    for stock, ours in zip(*results, strict=True):
        assert error_of(ours, stock) < 1e-3


@pytest.mark.parametrize("name", ["granite", "qwen3.5", "deepseek-v3"])
def test_a_quantised_file_stays_close_and_pickles_by_its_path(case, tmp_path, name):
    stock, path = case(name)
    model = from_pretrained(convert(path.parent, tmp_path / "q8.gguf", "MOSTLY_Q8_0"))
    logits, expected = model(PROMPTS).logits, stock(PROMPTS).logits
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.15
    pickled = pickle.dumps(model)
    assert len(pickled) < (tmp_path / "q8.gguf").stat().st_size / 4
    for twin in (pickle.loads(pickled), copy.deepcopy(model)):
        assert torch.equal(twin(PROMPTS).logits, logits)


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "granite"])
def test_a_hook_on_any_module_sees_and_changes_what_it_does_in_the_stock_model(case, name):
    stock, path = case(name)
    model = from_pretrained(path)
    before = model(PROMPTS).logits

    def scale(module, arguments, output):
        if isinstance(output, tuple):
            return tuple(0.5 * y if y is not None and y.is_floating_point() else y for y in output)
        return 0.5 * output

    for key, _ in model.model.layers[1].named_modules(prefix="model.layers.1"):
        with (
            model.get_submodule(key).register_forward_hook(scale),
            stock.get_submodule(key).register_forward_hook(scale),
        ):
            assert error_of(model(PROMPTS).logits, stock(PROMPTS).logits) < 1e-4, key
    assert torch.equal(model(PROMPTS).logits, before)


def test_changes_to_a_running_model_take_effect(case):
    def halve(module):
        forward = module.forward
        module.forward = lambda x: forward(x) / 2

    edits = [
        lambda layer: layer.mlp.gate.weight.data[:4].neg_(),
        lambda layer: layer.mlp.gate.e_score_correction_bias.data[5:].add_(0.5),
        lambda layer: setattr(layer.mlp.gate, "top_k", 2),
        lambda layer: setattr(layer.mlp.gate, "routed_scaling_factor", 1.0),
        lambda layer: setattr(layer.mlp.gate.weight, "data", layer.mlp.gate.weight.flip(0)),
        lambda layer: layer.input_layernorm.weight.data.mul_(2),
        lambda layer: layer.self_attn.k_proj.bias.data.add_(1),
        lambda layer: setattr(layer.self_attn, "scaling", 0.5),
        lambda layer: setattr(layer.mlp.shared_experts, "act_fn", torch.nn.ReLU()),
        lambda layer: halve(layer.self_attn.v_proj),
    ]
    stock, model = copy.deepcopy(case("glm-4.5")[0]), from_pretrained(case("glm-4.5")[1])
    for edit in edits:
        before = model(PROMPTS).logits
        for either in (stock, model):
            edit(either.model.layers[1])
        assert error_of(model(PROMPTS).logits, stock(PROMPTS).logits) < 1e-4
        assert error_of(model(PROMPTS).logits, before) > 1e-3


def test_functions_that_are_patched_into_transformers_take_effect(case, monkeypatch):
    stock, path = case("qwen3")
    earlier, source = from_pretrained(path), sys.modules[type(stock).__module__]
    before = stock(PROMPTS).logits
    for owner, name, patch in [
        (source, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k)),
        (source.Qwen3MoeRMSNorm, "forward", lambda self, x: x.tanh()),
    ]:
        with monkeypatch.context() as patches:
            patches.setattr(owner, name, patch)
            assert error_of(stock(PROMPTS).logits, before) > 0.01
            for model in (earlier, from_pretrained(path)):
                assert error_of(model(PROMPTS).logits, stock(PROMPTS).logits) < 1e-4


def test_a_block_and_matmuls_of_one_input_each_run_as_one_call(case, monkeypatch):
    model, calls = from_pretrained(case("qwen2")[1]), []
    for kind in (moe_cpu.Matmul, moe_cpu.MoeLayer, moe_cpu.Experts):

        def counted(self, *arguments, run=kind.__call__):
            calls.append(type(self).__name__)
            return run(self, *arguments)

        monkeypatch.setattr(kind, "__call__", counted)
    model(PROMPTS)
    assert calls == ["Matmul", "Matmul", "MoeLayer"] * 2 + ["Matmul"]


def test_it_compiles_into_one_graph_and_takes_a_static_cache(case):
    stock, path = case("granite")
    model = from_pretrained(path)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert error_of(compiled(PROMPTS).logits, stock(PROMPTS).logits) < 1e-4
    static = model.generate(PROMPTS, cache_implementation="static", **GREEDY)
    assert torch.equal(static, stock.generate(PROMPTS, **GREEDY))


def test_a_cache_can_be_copied_cropped_reordered_and_outgrown(case):
    ids, results = torch.randint(4, 200, (2, 90), generator=torch.Generator().manual_seed(0)), []
    for model in (case("qwen3")[0], from_pretrained(case("qwen3")[1])):
        with torch.inference_mode():
            cache = model(ids[:, :5]).cache
        deep, shallow = copy.deepcopy(cache), copy.copy(cache)
        shallow.layers = [copy.copy(layer) for layer in cache.layers]
        logits = [model(ids[:, 5:6], cache=cache).logits]
        logits += [model(ids[:, 9:10], cache=other).logits for other in (deep, shallow)]
        logits.append(model(ids[:, 6:89], cache=cache).logits)
        cache.crop(-80)
        logits.append(model(ids[:, 1:2], cache=cache).logits)
        cache.reorder_cache(torch.tensor([1, 1]))
        logits += [model(ids[:, 2:3], cache=either).logits for either in (cache, shallow)]
        results.append(torch.cat(logits, dim=1))
    assert error_of(*results) < 1e-4
    with pytest.raises(ValueError, match="cannot take"):
        model(ids[:1, :1], cache=cache)


def test_keywords_set_the_dtype_the_attention_and_the_config(case):
    stock, path = case("qwen3")
    model = from_pretrained(path, dtype="bfloat16", attn_implementation="eager", device_map="cpu")
    output = model(PROMPTS, output_attentions=True)
    assert output.logits.dtype == model.dtype == model.lm_head.weight.dtype == torch.bfloat16
    assert len(output.attentions) == 2
    assert error_of(output.logits.float(), stock(PROMPTS).logits) < 0.1
    stock = copy.deepcopy(stock)
    for layer in stock.model.layers:
        layer.mlp.gate.top_k = 1
    model = from_pretrained(moe_cpu.load(path), num_experts_per_tok=1)
    assert error_of(model(PROMPTS).logits, stock(PROMPTS).logits) < 1e-4
    with pytest.raises(TypeError, match="no setting 'load_in_4bit'"):
        from_pretrained(path, load_in_4bit=True)
    with pytest.raises(ValueError, match="device_map"):
        from_pretrained(path, device_map="cuda")


def test_weights_cannot_be_lost(case, tmp_path):
    model = from_pretrained(case("granite")[1])
    before = model(PROMPTS).logits
    model.tie_weights()
    with pytest.raises(RuntimeError, match="without them"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    assert torch.equal(model(PROMPTS).logits, before)


def test_generation_settings_and_the_tokenizer_come_from_the_file(case, tmp_path):
    path = case("granite")[1]
    settings = from_pretrained(path).generation_config
    assert (settings.eos_token_id, settings.pad_token_id) == ([2, 3], 0)
    assert not settings.do_sample
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    settings = from_pretrained(changed(path, tmp_path / "warm.gguf", sampling)).generation_config
    assert (settings.do_sample, settings.temperature, settings.top_k) == (True, 0.6, 20)
    tokenizer = load_tokenizer(path)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "the"}]).input_ids
    assert [TOKENS[id] for id in ids] == [*"user:Ġ", "the", "<|im_end|>"]


def test_a_repository_on_the_hub_is_named_with_its_file(case, tmp_path):
    stock, path = case("mixtral")
    snapshot = tmp_path / "models--someone--tiny/snapshots" / ("0" * 40) / "F32"
    snapshot.mkdir(parents=True)
    convert(path.parent, snapshot / "tiny.gguf", split_max_tensors=15)
    hub = {"cache_dir": tmp_path, "revision": "0" * 40, "local_files_only": True}
    shard = "F32/tiny-00002-of-00002.gguf"
    for model in (
        from_pretrained("someone/tiny", gguf_file=shard, **hub),
        from_pretrained(f"someone/tiny/{shard}", **hub),
        from_pretrained(snapshot),
    ):
        assert error_of(model(PROMPTS).logits, stock(PROMPTS).logits) < 1e-4
    assert len(load_tokenizer("someone/tiny", gguf_file=shard, **hub)) == len(TOKENS)
    (snapshot.parent / shard).unlink()
    with pytest.raises(ModelError, match="shard is missing"):
        from_pretrained(snapshot)


def test_a_file_that_is_no_whole_model_says_what_to_do(case, tmp_path):
    folder = tmp_path / "checkpoint"
    case("mixtral")[0].save_pretrained(folder)
    pack(folder, tmp_path / "experts.gguf")
    for name, cause in {
        tmp_path / "experts.gguf": "not a whole model.*experts=",
        folder: "a checkpoint, not a GGUF",
        str(tmp_path / "mdoel.gguf"): "no such file",
        "someone/tiny": "gguf_file=",
    }.items():
        with pytest.raises(ModelError, match=cause):
            from_pretrained(name)


ONES = moe_cpu.quantize(np.ones(32), "F32")


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "cause"),
    [
        ("mixtral", {"general.architecture": "dbrx"}, {}, "architecture 'dbrx' cannot"),
        ("mixtral", {}, {"rope_freqs.weight": ONES}, "no place for the tensor rope_freqs"),
        ("mixtral", {}, {"blk.1.attn_output.bias": ONES}, r"tensor blk\.1\.attn_output\.bias"),
        ("mixtral", {}, {"blk.1.attn_v.weight": None}, r"blk\.1\.attn_v\.weight is missing"),
        ("mixtral", {}, {"output_norm.weight": ONES}, r"output_norm\.weight gives the shape"),
        ("mixtral", {"llama.attention.head_count": 8}, {}, r"attn_q\.weight gives the shape"),
        ("mixtral", {"llama.attention.head_count": 0}, {}, "keys do not describe"),
        ("mixtral", {"llama.attention.head_count_kv": 0}, {}, "keys do not describe"),
        ("mixtral", {"llama.attention.head_count_kv": 1 << 30}, {}, r"attn_k\.weight gives the"),
        ("mixtral", {"llama.rope.freq_base": "high"}, {}, "freq_base is 'high'"),
        ("mixtral", {"llama.context_length": None}, {}, "llama.context_length is missing"),
        ("mixtral", {"llama.block_count": 1 << 30}, {}, r"blk\.2\..* is missing"),
        ("mixtral", {"llama.block_count": 1}, {}, r"MoE layers are \[0\]"),
        ("mixtral", {"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ("mixtral", {"llama.rope.dimension_count": 32}, {}, "rope.dimension_count"),
        ("mixtral", {"llama.attention.causal": False}, {}, "attention.causal"),
        ("mixtral", {"moe_cpu.expert_weights_scale": 2.0}, {}, "as MixtralTopKRouter does"),
        ("glm-4.5", {"glm4moe.expert_gating_func": 1}, {}, "does not choose its experts as"),
        ("deepseek-v3", {"deepseek2.expert_gating_func": 1}, {}, "does not choose its experts as"),
    ],
)
def test_what_the_model_would_not_compute_is_refused_by_name(
    case, tmp_path, name, keys, tensors, cause
):
    with pytest.raises(ModelError, match=cause):
        from_pretrained(changed(case(name)[1], tmp_path / "model.gguf", keys, tensors))


def test_a_matrixs_scale_is_applied_and_a_predicting_block_is_left_out(case, tmp_path):
    stock, path = case("glm-4.5")
    extra = {
        name.replace("blk.1.", "blk.2."): tensor
        for name, tensor in moe_cpu.load(path).tensors.items()
        if name.startswith("blk.1.")
    }
    extra["blk.0.attn_output.scale"] = moe_cpu.quantize([0.5], "F32")
    keys = {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    model = from_pretrained(changed(path, tmp_path / "model.gguf", keys, extra))
    stock = copy.deepcopy(stock)
    stock.model.layers[0].self_attn.o_proj.weight.mul_(0.5)
    assert error_of(model(PROMPTS).logits, stock(PROMPTS).logits) < 1e-4
