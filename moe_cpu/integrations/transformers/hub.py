"""From a path, or a repository on the hub and a file name, to a GGUF file on this machine."""

import os
import re
from pathlib import Path
from typing import Any

import transformers

from moe_cpu.errors import ModelError

HUB_KEYS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf)")


def find_gguf(name: str | os.PathLike[str], gguf_file: str | None, hub: dict[str, Any]) -> Path:
    """Downloads all of its shards if need be. `name` may be OWNER/REPOSITORY/FILE.gguf."""
    text = os.path.expanduser(name)
    is_local = os.path.exists(text) or not isinstance(name, str)
    if is_local:
        path = Path(text, hub.get("subfolder") or "", gguf_file or "")
        if not gguf_file and (path / "config.json").exists() and not any(path.glob("*.gguf")):
            remedy = "Pass a GGUF of it as experts=, or load a whole GGUF in its place"
            raise ModelError(path, "this is a checkpoint, not a GGUF file", remedy)
        return path
    if gguf_file is None:
        match = _ON_HUB.fullmatch(text)
        if text.lower().endswith(".gguf") and (not match or os.path.isdir(text.split("/")[0])):
            return Path(text)  # a mistyped path, which `load` reports
        if not match:
            remedy = "For a repository on the hub, name its GGUF with gguf_file= or pass experts="
            raise ModelError(text, "no such file was found", remedy)
        text, gguf_file = match.groups()
    names = [gguf_file]
    if shard := _SHARD.fullmatch(gguf_file):
        names = [f"{shard[1]}-{n + 1:05}-of-{shard[2]}.gguf" for n in range(int(shard[2]))] or names
    first, *_ = [transformers.utils.cached_file(text, file, **hub) for file in names]
    return Path(first)
