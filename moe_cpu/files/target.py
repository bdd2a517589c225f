"""Replacing a file without harming it, or the inputs that its contents come from."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

type StrPath = str | os.PathLike[str]


def check_target(path: StrPath, overwrite: bool, inputs: Iterable[StrPath] = ()) -> Path:
    """The file that writing to `path` makes, after any symlinks. Raises if it must not be made."""
    given = Path(os.path.expanduser(os.fsdecode(path)))
    target = Path(os.path.realpath(given))
    try:
        found = given.stat()
    except FileNotFoundError, NotADirectoryError:
        if not target.parent.is_dir():
            raise FileNotFoundError(f"there is no folder {target.parent} to write into") from None
    else:
        if stat.S_ISDIR(found.st_mode):
            raise IsADirectoryError(f"{given} is a folder; name a file")
        if not stat.S_ISREG(found.st_mode):
            raise FileExistsError(f"{given} is not a regular file; choose another name")
        for source in inputs:
            if os.path.exists(source) and given.samefile(source):
                raise ValueError(
                    f"writing {given} would overwrite an input, {source}; choose another name"
                )
    if not overwrite and os.path.lexists(given):
        raise FileExistsError(f"{given} exists; choose another name, or ask to overwrite it")
    return target


def _copy_permissions(old: os.stat_result, new: Path) -> None:
    if hasattr(os, "chown"):
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(new, *owner)
    new.chmod(stat.S_IMODE(old.st_mode))


@contextlib.contextmanager
def whole_file(path: StrPath, overwrite: bool, inputs: Iterable[StrPath] = ()) -> Iterator[Path]:
    """Yields a path to write, which becomes `path` only if the block ends well.

    A symlink is followed, a replaced file keeps its permissions, and none of `inputs` is replaced.
    """
    inputs = list(inputs)
    target = check_target(path, overwrite, inputs)
    with tempfile.TemporaryDirectory(prefix=".moe-cpu-", dir=target.parent) as folder:
        unfinished = Path(folder, target.name)
        yield unfinished
        with unfinished.open("rb+") as file:
            os.fsync(file.fileno())
        check_target(target, overwrite, inputs)
        if target.exists():
            _copy_permissions(target.stat(), unfinished)
        unfinished.replace(target)
