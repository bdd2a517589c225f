"""Tensor types that cannot be run, by id: who writes them, and what to use instead."""

from typing import NamedTuple

from moe_cpu.weights.formats import FORMATS, IK_FORMATS

_ANOTHER = "Download another quantisation of the model, such as Q4_K_M"
_NOT_INTERLEAVED = (
    "Use the file that it was repacked from, or download a quantisation whose name "
    "does not end in _R4, _R8 or _R16"
)


class ForeignType(NamedTuple):
    name: str
    origin: str
    remedy: str = _ANOTHER


_IK = {
    **{97: "Q8_0_X4", 98: "Q8_1_X4", 99: "Q8_2_X4", 134: "IQ1_BN", 135: "IQ2_BN"},
    **{136: "Q8_K64", 150: "Q8_K128", 151: "Q8_KV"},
}
# ik_llama.cpp has these ids too, but for activations and a retired type.
_OTHER_FORKS = {143: "PTQ1_0", 147: "TQP5", 148: "TQP6", 149: "TQP7"}
_IK_INTERLEAVED = {
    **{202: "Q4_0_R8", 206: "Q5_0_R4", 208: "Q8_0_R8", 210: "Q2_K_R4", 211: "Q3_K_R4"},
    **{212: "Q4_K_R4", 213: "Q5_K_R4", 214: "Q6_K_R4", 216: "IQ2_XXS_R4", 217: "IQ2_XS_R4"},
    **{218: "IQ3_XXS_R4", 219: "IQ1_S_R4", 220: "IQ4_NL_R4", 221: "IQ3_S_R4", 222: "IQ2_S_R4"},
    **{223: "IQ4_XS_R8", 229: "IQ1_M_R4", 230: "BF16_R16", 233: "Q6_0_R4", 335: "IQ2_BN_R4"},
    **{337: "IQ2_K_R4", 338: "IQ3_K_R4", 339: "IQ4_K_R4", 340: "IQ5_K_R4", 344: "IQ4_KS_R4"},
    **{352: "IQ5_KS_R4", 353: "MXFP4_R8", 397: "Q8_K_R16", 398: "Q8_KV_R8", 399: "Q8_K_R8"},
}
_RETIRED = {
    **{5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"},
    **{37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"},
}

FOREIGN_TYPES = frozendict(
    {id: ForeignType(name, "of ik_llama.cpp") for id, name in _IK.items()}
    | {
        id: ForeignType(name, "of ik_llama.cpp, with interleaved rows", _NOT_INTERLEAVED)
        for id, name in _IK_INTERLEAVED.items()
    }
    | {id: ForeignType(name, "of a fork of llama.cpp") for id, name in _OTHER_FORKS.items()}
    | {id: ForeignType(name, "which llama.cpp has retired") for id, name in _RETIRED.items()}
    | {
        4: ForeignType(
            "MXFP4_OLLAMA",
            "the layout of Ollama's first gpt-oss files",
            "Download the model again, from ggml-org on Hugging Face",
        ),
        36: ForeignType("I2_S", "of bitnet.cpp, or llama.cpp's retired IQ4_NL_4_4"),
    }
)


# Formats that run, by an id that some fork has given to another layout, or may give.
SHARED_IDS = frozendict({format.type_id: format for format in (FORMATS["F8_E4M3"], *IK_FORMATS)})


def unsupported(type_id: int, name: str | None) -> tuple[str, str]:
    """The cause and the remedy for a tensor of this type. `name` is ggml's, if it has one."""
    if shared := SHARED_IDS.get(type_id):
        cause = (
            f"has type {type_id}, but the sizes in the file are not those of {shared.name}: "
            "another fork of llama.cpp gives this id to its own type, or the file is damaged"
        )
        return cause, _ANOTHER
    if foreign := FOREIGN_TYPES.get(type_id):
        cause = f"has the unsupported type {type_id} ({foreign.name}, {foreign.origin})"
        return cause, foreign.remedy
    known_as = name or "which neither llama.cpp nor ik_llama.cpp defines"
    return f"has the unsupported type {type_id} ({known_as})", _ANOTHER
