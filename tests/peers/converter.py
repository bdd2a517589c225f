"""llama.cpp's converter, run in this process on tiny checkpoints."""

import contextlib
import copy
import functools
import importlib
import sys
from unittest import mock

from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.peers.tiny_models import tiny_model
from tests.real.granite import llama_cpp_source

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<|im_end|>"]
TOKENS = [*SPECIAL_TOKENS, *bytes_to_unicode().values(), "th", "the"]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_vendored = {}


@contextlib.contextmanager
def _its_own_gguf():
    """The converter needs the newer gguf package that comes with it."""

    def take_out():
        names = [name for name in sys.modules if name.partition(".")[0] == "gguf"]
        return {name: sys.modules.pop(name) for name in names}

    installed, source = take_out(), llama_cpp_source()
    sys.modules.update(_vendored)
    try:
        with mock.patch("sys.path", [str(source), str(source / "gguf-py"), *sys.path]):
            yield importlib.import_module("conversion"), importlib.import_module("gguf")
    finally:
        _vendored.update(take_out())
        sys.modules.update(installed)


def _write_vocabulary(writer):
    """Bytes and two merges. The converter accepts only the tokenizers of known models."""
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS)
    writer.add_token_types([3 if token in SPECIAL_TOKENS else 1 for token in TOKENS])
    writer.add_token_merges(["t h", "th e"])
    writer.add_pad_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(CHAT_TEMPLATE)


def convert(folder, output, file_type="ALL_F32", **options):
    """`options` are those of convert_hf_to_gguf.py, such as fuse_qkv."""
    with _its_own_gguf() as (conversion, gguf):
        settings = conversion.ModelBase.load_hparams(folder, False)
        converter_class = conversion.get_model_class(settings["architectures"][0])
        with mock.patch.object(converter_class, "no_mtp", True):
            converter = converter_class(
                folder, gguf.LlamaFileType[file_type], output, eager=True, **options
            )
            converter.set_vocab = functools.partial(_write_vocabulary, converter.gguf_writer)
            converter.write()
    return output


def converted(folder, model_type, settings=None, **options):
    """A tiny stock model, and its GGUF in the folder of its checkpoint."""
    settings = {"vocab_size": len(TOKENS), "eos_token_id": 2} | copy.deepcopy(settings or {})
    model = tiny_model(model_type, **settings)
    model.save_pretrained(folder)
    return model, convert(folder, folder / "model.gguf", **options)
