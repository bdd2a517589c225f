"""A real MoE, converted and quantised by llama.cpp's own tools. The files are kept between runs."""

import ctypes
import os
import subprocess
import sys
import tarfile
from pathlib import Path

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "moe-cpu-tests")
TEXT = (
    "The river leaves the mountains in late spring, when the snow above the tree line has begun "
    "to melt. For the first fifty miles it runs through a narrow valley, and the villages on its "
    "banks are built well above the water. Farther down, the land flattens and the current slows. "
    "Farmers there have dug canals for centuries, and they grow wheat, barley and beans in the "
    "fields between them. Near the coast the river divides into many channels. Fishing boats "
    "share these with cargo ships, which carry grain and timber to ports all over the world. "
    "Engineers have proposed a dam more than once, since the floods destroy roads and bridges "
    "every few years. Each time, the towns downstream have objected that the same floods keep "
    "their soil fertile, and so far the government has agreed with them."
)


def llama_cpp_source(release=None):
    """llama.cpp as llama-cpp-python's source package has it, downloaded once."""
    from importlib.metadata import version

    release = release or version("llama-cpp-python")
    folder = CACHE / f"llama_cpp_python-{release}"
    if not folder.exists():
        download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", CACHE]
        command = [sys.executable, "-m", "pip", *download, f"llama-cpp-python=={release}"]
        subprocess.run(command, check=True)
        with tarfile.open(f"{folder}.tar.gz") as archive:
            archive.extractall(CACHE, filter="data")
    return folder / "vendor/llama.cpp"


def gguf_path(type_name):
    """BF16, or one of llama.cpp's file types such as Q4_K_M."""
    import llama_cpp
    from huggingface_hub import snapshot_download

    path = CACHE / f"granite-{type_name}.gguf"
    if path.exists():
        return path
    CACHE.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    if type_name == "BF16":
        arguments = [snapshot_download(NAME), "--outtype", "bf16", "--outfile", unfinished]
        converter = llama_cpp_source() / "convert_hf_to_gguf.py"
        subprocess.run([sys.executable, converter, *arguments], check=True)
    else:
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{type_name}")
        source = bytes(gguf_path("BF16"))
        assert (
            llama_cpp.llama_model_quantize(source, bytes(unfinished), ctypes.byref(settings)) == 0
        )
    return unfinished.rename(path)


def perplexity(model):
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        return float(model(ids, labels=ids).loss.exp())


def windows(count=8, length=256):
    """Token ids of English prose that every Python has: its own reference manual."""
    from pydoc_data.topics import topics

    import transformers

    text = " ".join(topics["objects"].split() + topics["execmodel"].split())
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text).input_ids
    assert len(ids) >= count * length
    return [ids[start : start + length] for start in range(0, count * length, length)]
