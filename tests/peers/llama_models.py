"""Tiny whole models that llama.cpp runs, and what goes into and out of their MoE blocks."""

import ctypes
import re

import llama_cpp
import numpy as np

import moe_cpu
from moe_cpu.bench import ggml

LAYERS, VOCABULARY, HIDDEN, TOKENS = 4, 64, 128, 12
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
_PLAIN = """
    afmoe bailingmoe bailingmoe2 clover_moe dbrx deepseek deepseek2-ocr dots1 ernie4_5-moe
    exaone-moe glm4moe gpt-oss granite granitemoe hunyuan-moe hy_v3 k2-horizon laguna llada-moe
    llama llama-embed llama4 mellum minicpm minimax-01 minimax-m2 minimax-m3 mistral3 olmoe
    phimoe qwen2moe qwen35moe qwen3moe qwen3next qwen3vlmoe rnd1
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
    "nemotron_h_moe": {
        "attention.head_count_kv": [2, 0, 0, 0],
        "feed_forward_length": [0, 96, 0, 96],
    },
    "kimi-linear": LINEAR_ATTENTION,
    "bailingmoe3": LINEAR_ATTENTION,
    "glm5-next": LINEAR_ATTENTION
    | HYPER_CONNECTIONS
    | {"rope.dimension_count": 0, "attention.key_length": 32},
    "qwen4exp": HYPER_CONNECTIONS,
    "hy_v4": LATENT_ATTENTION | HYPER_CONNECTIONS | {"attention.indexer.top_k": 0},
    "xing4_0": LATENT_ATTENTION | HYPER_CONNECTIONS,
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


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def _tensor_shapes(path):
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
    assert model
    llama_cpp.llama_model_free(model)
    return shapes


def _stored_tensors(shapes, fused):
    """Those that a real file would have, with a scale for each expert matrix."""
    for name, shape in shapes.items():
        stem = name.rpartition(".")[0]
        block = re.match(r"(blk\.\d+\.)?", name)[0]
        is_dense_spare = (
            re.search(r"\.ffn_(gate|up|down|latent_up|latent_down)\.", name)
            and f"{block}ffn_down_exps.weight" in shapes
        )
        is_qkv_spare = "attn_qkv" in name and f"{block}attn_q.weight" in shapes
        is_scale_spare = name.endswith("scale") and not (
            name.endswith(("exps.scale", "shexp.scale")) and f"{stem}.weight" in shapes
        )
        if is_dense_spare or is_qkv_spare or (is_scale_spare and "hc_" not in name):
            continue
        if "gate_up_exps" in name and not fused:
            half = (shape[0], shape[1] // 2, shape[2]) if len(shape) == 3 else shape
            yield from ((name.replace("gate_up", part), half) for part in ("gate", "up"))
        else:
            yield name, shape


def write_model(path, architecture, changes=(), fused=False):
    keys = {
        f"{architecture}.{k}": v
        for k, v in (KEYS | VERIFIED[architecture] | dict(changes)).items()
        if v is not None
    }
    keys["tokenizer.ggml.model"] = "no_vocab"
    moe_cpu.write_gguf(path, architecture, keys, {})
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in _stored_tensors(_tensor_shapes(path), fused):
        values = rng.standard_normal(shape) / np.sqrt(shape[-1])
        if "norm" in name or name.endswith(".scale"):
            values += 1
        tensors[name] = moe_cpu.quantize(-abs(values) if "ssm_a" in name else values, "F32")
    moe_cpu.write_gguf(path, architecture, keys, tensors, overwrite=True)


def moe_inputs_and_outputs(path, has_shared_expert):
    """By block. The output is the first sum that takes in all of the block's experts."""
    values, reads, found = {}, {}, {}

    @llama_cpp.ggml_backend_sched_eval_callback
    def watch(address, asking, _):
        node = Node.from_address(address)
        if asking:
            return True
        sources = {
            source: Node.from_address(source).name.decode() for source in node.sources if source
        }
        reads[address] = set(sources.values()).union(*(reads.get(source, ()) for source in sources))
        if (
            node.type == 0
            and node.ne[0] == HIDDEN
            and ggml.call("is_contiguous", ggml.Pointer(address), returns=ctypes.c_bool)
        ):
            floats = ctypes.cast(node.data, ctypes.POINTER(ctypes.c_float))
            values[address] = np.ctypeslib.as_array(floats, node.shape()).reshape(-1, HIDDEN).copy()
        is_sum = ggml.call("op_desc", ggml.Pointer(address), returns=ctypes.c_char_p) == b"ADD"
        for block in range(LAYERS):
            parts = {
                f"blk.{block}.ffn_down_{kind}.weight"
                for kind in ("exps", "shexp")[: 1 + has_shared_expert]
            }
            if f"blk.{block}.ffn_gate_inp.weight" in sources.values():
                found[block] = [values[node.sources[1]]]
            elif is_sum and parts <= reads[address] and len(found[block]) == 1:
                found[block].append(values[address])
        return True

    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    assert model
    settings = llama_cpp.llama_context_default_params()
    settings.cb_eval, settings.n_ctx, settings.n_threads, settings.n_threads_batch = (
        watch,
        256,
        1,
        1,
    )
    context = llama_cpp.llama_init_from_model(model, settings)
    assert context
    batch = llama_cpp.llama_batch_init(TOKENS, 0, 1)
    batch.n_tokens = TOKENS
    for i in range(TOKENS):
        batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.logits[i] = 3 * i, i, 1, True
        batch.seq_id[i][0] = 0
    assert llama_cpp.llama_decode(context, batch) == 0
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return found
