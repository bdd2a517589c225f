"""What the layers, which are frozen dataclasses, have in common."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any


class Frozen:
    """A plan is built from the fields once, so they are fixed. `copy.replace` makes variants."""

    def _set(self, **values: object) -> None:
        """For `__post_init__`."""
        vars(self).update(values)

    def __reduce__(self) -> tuple[Callable[[], Any], tuple[()]]:
        kind: Any = type(self)
        fields = [field.name for field in dataclasses.fields(kind)]
        return partial(kind, **{name: getattr(self, name) for name in fields}), ()
