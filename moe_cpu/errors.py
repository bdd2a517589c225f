"""The error for files that cannot be run."""

import os


def printable(text: object, limit: int = 2000) -> str:
    """`text` on one line, with everything that a terminal would act on escaped."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:limit])
    return shown + "..." * (len(whole) > limit)


class ModelError(ValueError):
    """A model file cannot be run. The message names the file, the cause and the remedy."""

    def __init__(self, path: str | os.PathLike[str], cause: str, remedy: str) -> None:
        super().__init__(path, cause, remedy)
        self.path, self.cause, self.remedy = path, cause, remedy

    def __str__(self) -> str:
        return f"{printable(self.path)}: {printable(self.cause, 600)}. {printable(self.remedy)}."
