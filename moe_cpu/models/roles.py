"""The part that each tensor of a block plays, by its usual name without "blk.N."."""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.DOTALL)


# No part of what `layer(x)` computes.
OUTSIDE_LAYER = _any_of(
    # Attention, and what takes its place
    r"(attn|cross_attn|linear_attn|self_attn|ssm|shortconv|cca|kda|indexer|time_mix)([_.].*)?",
    # Norms of the block's input and output
    r"(ffn_norm|ffn_norm_exps|ffn_norm_ada_(down|up)|(ffn|block)_post_norm|post_norm)\.\w+",
    r"((pre|post)_(ffw|ffn|attn|attention)_norm(_\d)?|layer_output_norm)\.\w+",
    # The residual stream
    r"(hc|mlp_mhc|loop|altup|laurel|mudd)_.*",
    r"(ffn_res_(query|score|scale_hs)|ffn_resid_(alpha|beta|scale)|layer_output_scale)(\.\w+)?",
    # Convolutions over tokens, embeddings of a layer's own, and multi-token prediction
    r"ffn_(post_conv|conv_base|conv_proj)(\.\w+)?",
    r"(ple_|engram_|inp_gate\.|proj\.|nextn\.).*",
    # For runtimes that quantise activations with a fixed scale
    r".*\.input_scale",
)
DENSE = re.compile(r"ffn_(gate|up|gate_up|down)\.(weight|bias|scale)")
# Part of what `layer(x)` computes, but no part of `layer.experts(x, ids, weights)`.
OUTSIDE_EXPERTS = _any_of(
    # Routing
    r"ffn_(gate_inp|gate_tid2eid|router_(eda|fc1|fc2|norm|out)|exp_embd)\.(weight|bias|scale)",
    r"exp_probs_b(_vl)?\.bias",
    # Shared experts, dense branches and second sets of experts
    r"ffn_(gate|up|gate_up|down|gate_inp)(_shexp|_chexps)?\.(weight|bias|scale)",
    # Latent projections, and the norms beside them
    r"ffn_(latent_(down|up)|routed_(down|up|norm)|pre_exp_norm)\.\w+",
)
# An expert's own matrix, as Mixtral was first converted: the part, the expert and the suffix.
OF_ONE_EXPERT = re.compile(r"ffn_(gate|up|down)\.(0|[1-9][0-9]{0,8})\.(\w+)")
# Has an entry for each expert, along its first axis.
FOR_EACH_EXPERT = _any_of(
    r"ffn_(gate|up|gate_up|down)_exps\.\w+",
    r"ffn_gate_inp\.(weight|bias)",
    r"exp_probs_b(_vl)?\.bias",
)
# Depends on the experts' ids in some other way.
TIED_TO_IDS = _any_of(r"ffn_(gate_tid2eid|router_\w+|exp_embd|\w+_chexps)\.\w+")
