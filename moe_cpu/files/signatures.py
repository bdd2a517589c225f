"""What a file is, if it is not a whole GGUF file, and what its owner can do about it."""

import glob
import re
import shlex
from pathlib import Path

from moe_cpu.errors import ModelError

DOWNLOAD_AGAIN = "Download the file again"
FINISH_DOWNLOAD = "Finish the download"
PACK_CHECKPOINT = "Run `moe-cpu pack` on the checkpoint's folder, or download a GGUF of the model"
_UNPACK = "Unpack it, and give the .gguf file inside"
_CONVERT = "Download a GGUF of the model, or convert it again with llama.cpp"

# A pattern for a file's first bytes, what such a file is, and the remedy.
_SIGNATURES = (
    (
        rb"version https://git-lfs",
        "a Git LFS pointer, not the model",
        "Run `git lfs pull`",
    ),
    (
        rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z][ -~]{3}",
        "an HTML page, not a GGUF file",
        "Download the file itself: on Hugging Face the link has /resolve/, not /blob/",
    ),
    (rb".{4}\0{4}\{\s*\"", "a safetensors file, not a GGUF file", PACK_CHECKPOINT),
    (
        rb"PK\x03\x04.*data\.pkl|\x80[\x02-\x05]",
        "a PyTorch checkpoint, not a GGUF file",
        "Download a GGUF of the model, or its safetensors for `moe-cpu pack`",
    ),
    (rb"PK\x03\x04", "a zip archive, not a GGUF file", _UNPACK),
    (
        rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|7z\xbc\xaf|BZh\d|Rar!",
        "a compressed archive, not a GGUF file",
        _UNPACK,
    ),
    (rb"lmgg|fmgg|tjgg|algg", "in GGML's format from before GGUF, not a GGUF file", _CONVERT),
    (
        rb"MZqFpD|jartsr",
        "a llamafile, not a GGUF file",
        "Run `unzip` on it, and give the .gguf file inside",
    ),
    (
        rb"\{\s*\"schemaVersion\"",
        "an Ollama manifest, not a GGUF file",
        "Give the file that `ollama show --modelfile MODEL` names after FROM",
    ),
    (
        rb"(Entry|Repository|Revision) not found|Invalid (username|credentials)|Access to model"
        rb"|\{\s*\"error\"",
        "a server's error message, not a GGUF file",
        "Check the link and your access to it, and download the file again",
    ),
    (
        rb"\s*\{\s*\"",
        "JSON, not a GGUF file",
        "Give a .gguf file; `moe-cpu pack` makes one from a Hugging Face checkpoint's folder",
    ),
    (rb"\0{64}", "not a GGUF file yet: it starts with zeros", FINISH_DOWNLOAD),
)
# How uploaders and `split` name the pieces of a file that was cut at arbitrary bytes.
_PIECE = re.compile(
    r"(.*\.gguf)([._-]part(\d+)of(\d+)|[._-](?:part|split)?[._-]?(?:\d+|[a-z]{1,2}))", re.IGNORECASE
)


def join_pieces(path: Path) -> ModelError | None:
    """The error for a file that is named as one piece of a GGUF file that was cut up."""
    if not (match := _PIECE.fullmatch(path.name)):
        return None
    whole, count = match[1], int(match[4] or 0)
    found = (_PIECE.fullmatch(p.name) for p in path.parent.glob(glob.escape(whole) + "?*"))
    pieces = [piece[0] for piece in found if piece and piece[1] == whole]
    pieces.sort(key=lambda name: (len(name), name))
    if len(pieces) < 2 and not count:
        return None
    cause = f"this is one of {count or len(pieces)} parts of a GGUF file that was cut up"
    if len(pieces) < count:
        remedy = f"Download all the parts, and join them in order into {whole} with `cat`"
    else:
        remedy = f"Join them, in their folder: `cat {shlex.join(pieces)} > {shlex.quote(whole)}`"
    return ModelError(path, cause, remedy)


def cut_off(path: Path, size: int, where: str) -> ModelError:
    cause = f"the file is truncated: it ends after {size} bytes, {where}"
    return join_pieces(path) or ModelError(path, cause, FINISH_DOWNLOAD)


def not_a_file(path: Path) -> ModelError:
    if path.exists():
        return ModelError(path, "this is not a regular file", "Check the path")
    if path.is_symlink():
        cause = f"this is a link to {path.readlink()}, and no such file was found"
        return ModelError(path, cause, DOWNLOAD_AGAIN)
    for piece in sorted(path.parent.glob(glob.escape(path.name) + "?*")):
        if error := join_pieces(piece):
            return error
    if re.match(r"(https?|hf):/", path.as_posix()):
        return ModelError(
            path, "this is a link, not a file", "Download the file, and give its path"
        )
    if re.fullmatch(r"\w[\w.-]*/[\w.:-]+", path.as_posix()) and not path.parent.exists():
        remedy = "Check the path. To use a Hugging Face repository, get it with `hf download` first"
        return ModelError(path, "no such file was found", remedy)
    return ModelError(path, "no such file was found", "Check the path")


def check_start(path: Path, start: bytes) -> None:
    """Raises unless these first bytes are those of a GGUF file that can be read."""
    if not start:
        raise ModelError(path, "the file is empty, so it is not a GGUF file", DOWNLOAD_AGAIN)
    if not b"GGUF".startswith(start[:4]):
        if error := join_pieces(path):
            raise error
        for pattern, what, remedy in _SIGNATURES:
            if re.match(pattern, start, re.DOTALL):
                raise ModelError(path, f"this is {what}", remedy)
        remedy = "Give a .gguf file; `moe-cpu pack` makes one from a Hugging Face checkpoint"
        raise ModelError(path, f"this is not a GGUF file: it starts with {start[:4]!r}", remedy)
    if len(start) < 8:
        raise cut_off(path, len(start), "inside its header")
    if int.from_bytes(start[4:8], "big") in (1, 2, 3):
        raise ModelError(path, "the data is big-endian", "Use the little-endian file of this model")
    version = int.from_bytes(start[4:8], "little")
    if version not in (2, 3):
        raise ModelError(path, f"GGUF version {version} is not 2 or 3", _CONVERT)
