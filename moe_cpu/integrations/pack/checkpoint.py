"""A Hugging Face checkpoint in a folder or on the hub: its config and its safetensors files."""

import json
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
import safetensors
import transformers
from numpy.typing import NDArray

from moe_cpu.errors import ModelError

DOWNLOAD_AGAIN = "Download the checkpoint again"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_IS_GGUF = "Run it as it is, or change its type with llama.cpp's llama-quantize"


class Stored(NamedTuple):
    """A tensor of a checkpoint. `dtype` is safetensors' name for it, such as BF16."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, expert: int | None = None) -> NDArray[np.float32]:
        # Opened anew each time, so that the pages read so far leave this process.
        with safetensors.safe_open(self.path, "pt") as file:
            values = file.get_slice(self.key)[... if expert is None else expert]
        return np.asarray(values.float().numpy())


def _check_local_path(name: str) -> None:
    path = Path(name)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":
                raise ModelError(name, "this is a GGUF file already, not a checkpoint", _IS_GGUF)
        raise ModelError(name, "this is one file", "Name the checkpoint's folder")
    if path.is_dir():
        if (path / "config.json").exists():
            return
        if any(path.glob("*.gguf")):
            raise ModelError(name, "the folder holds a GGUF file, not a checkpoint", _IS_GGUF)
        raise ModelError(name, "the folder has no config.json", "Name the checkpoint's folder")
    try:
        huggingface_hub.utils.validate_repo_id(name)
    except ValueError:
        raise ModelError(name, "there is no such folder", "Check the path") from None


class Checkpoint:
    """Opening one reads only its config. `revision` is a branch, tag or commit on the hub."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self._revision = os.path.expanduser(name), revision
        _check_local_path(self.name)
        if revision is not None and os.path.isdir(self.name):
            raise ModelError(self.name, "a folder has no revisions", "Leave the revision out")
        try:
            self._folder = self._file("config.json").parent
        except OSError as error:
            wanted = "model of this name" + f" at the revision {revision}" * bool(revision)
            cause = f"there is no such folder, and the hub gave no {wanted}"
            remedy = f"Check the name. The hub's answer: {str(error).partition('\n')[0]}"
            raise ModelError(self.name, cause, remedy.rstrip(".")) from error
        if not os.path.isdir(self.name):
            self._revision = self._folder.name  # the commit, so that all files come from one
        try:
            self.config: Any = transformers.AutoConfig.from_pretrained(
                self._folder, trust_remote_code=False
            )
        except Exception as error:  # a config class raises whatever its checks like
            cause = f"transformers cannot read its config.json: {error}"
            raise ModelError(self.name, cause, "Check the file") from error

    def files(self) -> list[Path]:
        """The checkpoint's files that are on this machine."""
        return [*self._folder.glob("*.json"), *self._folder.rglob("*.safetensors")]

    def tensors(self, wanted: Callable[[str], bool]) -> dict[str, Stored]:
        """Downloads only the files that hold a wanted tensor."""
        listing = self._listing()
        if listing.suffix != ".json":
            return {key: t for key, t in _stored_in(listing).items() if wanted(key)}
        shard_of = {key: name for key, name in _read_index(listing).items() if wanted(key)}
        shards = {name: _stored_in(self._shard(name)) for name in sorted(set(shard_of.values()))}
        for key, name in shard_of.items():
            if key not in shards[name]:
                cause = f"the index puts {key} in {name}, which lacks it"
                raise ModelError(self.name, cause, DOWNLOAD_AGAIN)
        return {key: shards[name][key] for key, name in shard_of.items()}

    def _file(self, name: str) -> Path:
        return Path(transformers.utils.cached_file(self.name, name, revision=self._revision))

    def _shard(self, name: str) -> Path:
        try:
            return self._file(name)
        except OSError as error:
            raise ModelError(self.name, f"its shard {name} is missing", DOWNLOAD_AGAIN) from error

    def _listing(self) -> Path:
        """The one weights file or the index of several, in transformers' order of preference."""
        named = getattr(self.config, "transformers_weights", None)
        failure = None
        for name in [named] if named else [_WEIGHTS, _INDEX]:
            try:
                return self._file(name)
            except OSError as error:
                failure = error
        cause = f"it has no {named or f'{_WEIGHTS} or {_INDEX}'}, and only safetensors are read"
        raise ModelError(self.name, cause, "Save it with save_pretrained") from failure


def _read_index(path: Path) -> dict[str, str]:
    try:
        shard_of = dict(json.loads(path.read_bytes())["weight_map"])
        for shard in map(PurePosixPath, set(shard_of.values())):
            if shard.is_absolute() or ".." in shard.parts:
                raise ValueError(f"{shard} lies outside the checkpoint")
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(path, f"the index is damaged: {error}", DOWNLOAD_AGAIN) from None
    return shard_of


def _stored_in(path: Path) -> dict[str, Stored]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            return {
                key: Stored(path, key, tuple(found.get_shape()), found.get_dtype())
                for key, found in slices.items()
            }
    except safetensors.SafetensorError as error:
        raise ModelError(path, f"it cannot be read: {error}", DOWNLOAD_AGAIN) from None
