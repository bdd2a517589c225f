"""Tiny whole models that llama.cpp runs, and what goes into and out of their MoE blocks."""

import ctypes
import re
from typing import NamedTuple

import gguf
import llama_cpp
import numpy as np

import moe_cpu
from moe_cpu.bench import ggml
from tests.support import gguf_header

LAYERS, VOCABULARY, HIDDEN, TOKENS = 4, 64, 128, 12
TOKEN_IDS = 3 * np.arange(TOKENS)
# Every architecture gets every routing key, so that ignoring one is tested too.
KEYS = {
    "vocab_size": VOCABULARY,
    "context_length": 256,
    "embedding_length": HIDDEN,
    "block_count": LAYERS,
    "feed_forward_length": 96,
    "logit_scale": 1.0,
    "leading_dense_block_count": 1,
    "interleave_moe_layer_step": 1,
    "expert_count": 12,
    "expert_used_count": 2,
    "expert_feed_forward_length": 96,
    "expert_shared_feed_forward_length": 96,
    "expert_shared_count": 1,
    "expert_gating_func": 2,
    "expert_weights_scale": 2.5,
    "expert_weights_norm": True,
    "expert_group_count": 3,
    "expert_group_used_count": 2,
    "swiglu_clamp_exp": 0.7,
    "swiglu_clamp_shexp": 0.4,
    "activation.situ_beta": 0.8,
    "activation.situ_linear_beta": 1.5,
    "attention.head_count": 2,
    "attention.head_count_kv": 2,
    "attention.layer_norm_epsilon": 1e-5,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.clamp_kqv": 8.0,
    "attention.sliding_window": 32,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 32,
    "attention.indexer.head_count": 2,
    "attention.indexer.key_length": 64,
    "attention.indexer.top_k": 64,
    "attention.indexer.block_size": 4,
    "attention.indexer.local_blocks": 1,
    "attention.rope_pattern": [1] * LAYERS,
    "residual_scale": 1.0,
    "rope.dimension_sections": [8, 8, 8, 8],
    "full_attention_interval": 2,
    "shortconv.l_cache": 3,
    "kda.head_dim": 64,
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 256,
    "ssm.state_size": 128,
    "ssm.time_step_rank": 2,
    "ssm.group_count": 2,
}
LATENT_ATTENTION = {
    "attention.head_count_kv": 1,
    "attention.key_length": 64,
    "attention.value_length": 32,
    "attention.key_length_mla": 64,
    "attention.value_length_mla": 32,
    "rope.dimension_count": 32,
}
RECURRENT_LAYERS = {"attention.head_count_kv": [2, 0, 2, 0]}
WINDOWED_LAYERS = {"attention.sliding_window_pattern": [1, 0, 1, 0]}
HYPER_CONNECTIONS = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
    "hyper_connection.low_rank": 8,
    "hyper_connection.magnitude": 2.0,
    "attention.compress_ratios": [4] * LAYERS,
    "attention.indexer.kpool": 4,
}
LINEAR_ATTENTION = LATENT_ATTENTION | {
    "attention.head_count_kv": [1, 0, 1, 0],
    "kda.gate_lower_bound": -5.0,
}
DEEPSEEK4 = HYPER_CONNECTIONS | {
    "attention.head_count_kv": 1,
    "attention.key_length": 64,
    "attention.value_length": 64,
    "attention.indexer.key_length": 128,
    "attention.output_group_count": 2,
    "attention.output_lora_rank": 32,
    "attention.compress_rope_freq_base": 1e4,
    "attention.compress_ratios": [0] * LAYERS,
    "rope.dimension_count": 32,
    "expert_gating_func": 4,
    "hash_layer_count": 0,
}
INKLING = WINDOWED_LAYERS | {
    "vocab_size_unpadded": VOCABULARY,
    "attn_res.block_size": 1,
    "attention.qk_clip": 5.0,
    "attention.relative_length": 4,
    "attention.relative_extent": 16,
    "attention.relative_clip": 1.0,
    "attention.log_scale_floor": 4,
    "attention.log_scale_alpha": 0.1,
}
KIMI_K3 = LINEAR_ATTENTION | {"attn_res.block_size": 2}
LATENT_EXPERTS = {"moe_latent_size": 64, "expert_latent_length": 64}
_PLAIN = """
    afmoe arctic bailingmoe bailingmoe2 clover_moe dbrx deepseek deepseek2-ocr dots1 ernie4_5-moe
    exaone-moe glm4moe gpt-oss granite granitemoe grok hunyuan-moe hy_v3 k2-horizon laguna
    llada-moe llama llama-embed llama4 mellum minicpm minimax-01 minimax-m2 minimax-m3 mistral3
    olmoe phimoe qwen2moe qwen35moe qwen3moe qwen3next qwen3vlmoe rnd1 smallthinker
"""
# What each architecture needs beyond KEYS.
VERIFIED = {
    **{name: {} for name in _PLAIN.split()},
    **dict.fromkeys(
        ("beam", "flint", "granite_swa", "kolibri1", "maple", "mimo2", "step35"), WINDOWED_LAYERS
    ),
    **dict.fromkeys(
        ("deepseek2", "deepseek32", "glm-dsa", "mistral4", "mistral-large4"), LATENT_ATTENTION
    ),
    **dict.fromkeys(("granitehybrid", "jamba", "lfm2moe"), RECURRENT_LAYERS),
    **dict.fromkeys(
        ("nemotron_h", "nemotron_h_moe"),
        frozendict(
            {"attention.head_count_kv": [2, 0, 0, 0], "feed_forward_length": [0, 96, 0, 96]}
        ),
    ),
    "kimi-linear": LINEAR_ATTENTION,
    "bailingmoe3": LINEAR_ATTENTION,
    "glm5-next": LINEAR_ATTENTION
    | HYPER_CONNECTIONS
    | {"rope.dimension_count": 0, "attention.key_length": 32},
    "qwen4exp": HYPER_CONNECTIONS,
    "hy_v4": LATENT_ATTENTION | HYPER_CONNECTIONS | {"attention.indexer.top_k": 0},
    "xing4_0": LATENT_ATTENTION | HYPER_CONNECTIONS,
    "cohere2moe": WINDOWED_LAYERS,
    "deepseek4": DEEPSEEK4 | {"hash_layer_count": 1, "attention.compress_ratios": [0, 0, 4, 128]},
    "deepseek41": DEEPSEEK4
    | {
        "attention.compress_ratios": [0, 0, 2, 2],
        "attention.kv_source_layers": [2],
        "attention.indexer.source_layers": [2],
    },
    "dflash": DEEPSEEK4 | {"target_layers": [0, 1], "rope.dimension_sections": None},
    "dots3note": LATENT_ATTENTION
    | WINDOWED_LAYERS
    | {f"{key}_swa": value for key, value in LATENT_ATTENTION.items()}
    | {
        "attention.kv_lora_rank_swa": 32,
        "attention.indexer.types": [0, 1, 0, 1],
        "rope.freq_base_swa": 1e4,
    },
    "gemma4": WINDOWED_LAYERS
    | {
        "embedding_length_per_layer_input": 32,
        "attention.key_length_swa": 64,
        "attention.value_length_swa": 64,
    },
    "grovemoe": {"expert_group_scale": 0.5, "experts_per_group": 2, "expert_group_count": None},
    "inkling2": INKLING,
    "inkling2_loop": INKLING
    | {"loop.start": 1, "loop.end": 2, "loop.count": 2, "loop.gate_rank": 8},
    "kimi-k3": KIMI_K3,
    "kimi-k31": KIMI_K3,
    "maion-coder": WINDOWED_LAYERS | LATENT_EXPERTS,
    "metis16": RECURRENT_LAYERS
    | LATENT_EXPERTS
    | {
        "hyper_connection.count": 4,
        "metis.pass_count": 2,
        "metis.memory_length": 64,
        "metis.route_length": 32,
        "metis.continuation_logit_limit": 4.0,
        "attention.pass_lora_rank": 8,
        "ssm.norm_epsilon": 1e-5,
    },
    "muse-spark": WINDOWED_LAYERS
    | LATENT_EXPERTS
    | {"post_norm_epsilon": 1e-5, "rope.freq_base_swa": 1e4, "final_logit_softcapping": 30.0},
    "nomic-bert-moe": {"moe_every_n_layers": 2, "attention.causal": False},
    "zaya1": {
        "ssm.conv_kernel": 2,
        "router_hidden_size": 32,
        "expert_used_count": 1,
        "expert_group_count": None,
    },
    "zonos3": LATENT_EXPERTS,
}


class Node(ctypes.Structure):
    """ggml_tensor."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int32 * 18),
        ("sources", ctypes.c_void_p * 10),
        ("view", ctypes.c_void_p * 2),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
    )

    def shape(self):
        return tuple(np.trim_zeros(np.array(self.ne[::-1]) - 1, "f") + 1) or (1,)

    def values(self):
        """A copy with four axes, of a float32 or int32 node."""
        shape, strides = self.ne[::-1], self.nb[::-1]
        size = sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True)) + 4
        memory = (ctypes.c_char * size).from_address(self.data)
        return np.ndarray(shape, np.int32 if self.type else np.float32, memory, 0, strides).copy()

    def source(self, index):
        return Node.from_address(self.sources[index])


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def tensor_shapes(path):
    """Of every tensor that llama.cpp would take for the keys in this file, optional ones too."""
    shapes = {}

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
    def note(address, _):
        node = Node.from_address(address)
        shapes[node.name.decode()] = node.shape()

    read_keys = ggml.library().gguf_init_from_file
    read_keys.restype = ctypes.c_void_p
    create = ctypes.CDLL(llama_cpp.llama_cpp._lib._name).llama_model_init_from_user
    create.restype = ctypes.c_void_p
    keys = ctypes.c_void_p(read_keys(bytes(path), _GgufParams(True, None)))
    model = create(keys, note, None, llama_cpp.llama_model_default_params())
    if not model:
        return {}
    llama_cpp.llama_model_free(model)
    return shapes


# llama.cpp would take these in any MoE block, but most architectures' files lack them.
_DENSE, _LATENT = r"\.ffn_(gate|up|down)\.", r"\.ffn_(latent|routed)_"
_WITH_DENSE_BRANCH = ("arctic", "gemma4")
_NEEDED = "hc_|ffn_gate_inp.scale"  # of the tensors named scale, other than the experts'


def _stored_tensors(shapes, fused, spare):
    """Those that a real file would have, with a scale for each expert matrix."""
    for name, shape in shapes.items():
        stem = name.rpartition(".")[0]
        block = re.match(r"(blk\.\d+\.)?", name)[0]
        is_spare = re.search(spare, name) and f"{block}ffn_down_exps.weight" in shapes
        is_qkv_spare = "attn_qkv" in name and f"{block}attn_q.weight" in shapes
        is_scale_spare = name.endswith("scale") and not (
            name.endswith(("exps.scale", "shexp.scale")) and f"{stem}.weight" in shapes
        )
        if is_spare or is_qkv_spare or (is_scale_spare and not re.search(_NEEDED, name)):
            continue
        if "gate_up_exps" in name and not fused:
            half = (shape[0], shape[1] // 2, shape[2]) if len(shape) == 3 else shape
            yield from ((name.replace("gate_up", part), half) for part in ("gate", "up"))
        else:
            yield name, shape


def model_keys(architecture, changes=()):
    values = KEYS | VERIFIED.get(architecture, {}) | dict(changes)
    keys = {f"{architecture}.{key}": value for key, value in values.items() if value is not None}
    return keys | {"tokenizer.ggml.model": "no_vocab", "tokenizer.ggml.token_type_count": 1}


def write_model(path, architecture, changes=(), fused=False, dense=False):
    keys = model_keys(architecture, changes)
    moe_cpu.write_gguf(path, architecture, keys, {})
    spare = ["$^"] + [_DENSE] * (architecture not in _WITH_DENSE_BRANCH and not dense)
    spare += [_LATENT] * (f"{architecture}.moe_latent_size" not in keys)
    spare += [r"_shexp\.scale"] * architecture.startswith("kimi-k3")  # which llama.cpp ignores
    fused |= architecture.startswith(("inkling2", "metis16", "zaya1"))  # which take no other form
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in _stored_tensors(tensor_shapes(path), fused, "|".join(spare)):
        values = rng.standard_normal(shape) / np.sqrt(shape[-1])
        if "norm" in name or name.endswith(".scale"):
            values += 1
        tensors[name] = moe_cpu.quantize(-abs(values) if "ssm_a" in name else values, "F32")
        if "tid2eid" in name:  # int32, which only a file's own tensors can be
            ids = rng.integers(0, KEYS["expert_count"], shape, np.int32)
            tensors[name] = int32_tensor(path.with_suffix(".ids"), ids)
    moe_cpu.write_gguf(path, architecture, keys, tensors, overwrite=True)
    return path


def int32_tensor(path, array):
    type_id = gguf.GGMLQuantizationType.I32
    path.write_bytes(gguf_header({}, [("ids", array.shape, type_id, 0)]) + array.tobytes())
    return moe_cpu.load(path).tensors["ids"]


class Routed(NamedTuple):
    """What a block's routed experts were given, and the weighted sum of their outputs."""

    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray
    y: np.ndarray


class Watcher:
    """Notes what goes into and out of each MoE block, the first time that it runs.

    `outputs` has the first sum or product that takes in all of `parts`, which name tensors of a
    block. `trailing` names the operations on that result which still belong to the block.
    """

    def __init__(self, parts, trailing=()):
        self.parts, self.trailing = parts, trailing
        self.outputs, self.router_inputs, self.latent_inputs, self.named = {}, {}, {}, {}
        self.routed, self.inputs, self.reads, self.unfinished = {}, {}, {}, {}

    def __call__(self, address, asking, _):
        if not asking:
            self.note(address)
        return True

    def note(self, address):
        node = Node.from_address(address)
        sources = {s: Node.from_address(s).name.decode() for s in node.sources if s}
        reads = set(sources.values()).union(*(self.reads.get(source, ()) for source in sources))
        self.reads[address] = reads
        operation = ggml.call("op_desc", ggml.Pointer(address), returns=ctypes.c_char_p).decode()
        if node.name.startswith((b"attn_out-", b"ffn_moe_combined-")):
            self.named.setdefault(node.name.decode(), node.values().reshape(TOKENS, -1))
        for block, (last, left) in self.unfinished.items():
            if left and last in sources and operation == left[0]:
                self.outputs[block] = node.values().reshape(TOKENS, -1)
                self.unfinished[block] = address, left[1:]
        if operation not in ("MUL_MAT", "MUL_MAT_ID", "MUL", "ADD"):
            return
        for block in range(LAYERS):
            first = sources[node.sources[0]].removeprefix(f"blk.{block}.")
            is_whole = {f"blk.{block}.{part}.weight" for part in self.parts} <= reads
            if first == "ffn_gate_inp.weight":
                self.router_inputs.setdefault(block, node.source(1).values().reshape(TOKENS, -1))
            elif first in ("ffn_latent_down.weight", "ffn_routed_down.weight"):
                self.latent_inputs.setdefault(block, node.source(1).values().reshape(TOKENS, -1))
            elif first in ("ffn_up_exps.weight", "ffn_gate_up_exps.weight"):
                x, ids = node.source(1).values()[0, :, 0], node.source(2).values()[0, 0]
                self.inputs.setdefault(block, (x, ids))
            elif node.name == f"ffn_moe_weighted-{block}".encode() and block in self.inputs:
                weights, y = node.source(1).values()[0, :, :, 0], node.values()[0].sum(axis=1)
                self.routed.setdefault(block, Routed(*self.inputs[block], weights, y))
            elif operation in ("ADD", "MUL_MAT") and is_whole and block not in self.outputs:
                self.outputs[block] = node.values().reshape(TOKENS, -1)
                self.unfinished[block] = address, self.trailing


def run(path, watcher=None, media=False):
    """Runs one batch through llama.cpp, and returns the last token's logits, if it has any.

    With `media` the batch holds embeddings, as of an image, in place of TOKEN_IDS.
    """
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    assert model
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 256, 1, 1
    if watcher:
        settings.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(watcher)
    context = llama_cpp.llama_init_from_model(model, settings)
    assert context
    batch = llama_cpp.llama_batch_init(TOKENS, HIDDEN * media, 1)
    batch.n_tokens = TOKENS
    if media:
        embeddings = np.ctypeslib.as_array(batch.embd, (TOKENS, HIDDEN))
        embeddings[:] = np.random.default_rng(0).standard_normal(embeddings.shape)
    else:
        np.ctypeslib.as_array(batch.token, (TOKENS,))[:] = TOKEN_IDS
    for i in range(TOKENS):
        batch.pos[i], batch.n_seq_id[i], batch.logits[i] = i, 1, True
        batch.seq_id[i][0] = 0
    assert llama_cpp.llama_decode(context, batch) == 0
    logits = None if watcher else llama_cpp.llama_get_logits_ith(context, -1)[:VOCABULARY]
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return logits


def architecture_names():
    """Of the installed llama.cpp."""
    name_of = ctypes.CDLL(llama_cpp.llama_cpp._lib._name)["_Z15llama_arch_name8llm_arch"]
    name_of.restype = ctypes.c_char_p
    return {name_of(number).decode() for number in range(1000)} - {"unknown", "(unknown)"}
