"""Prism's Hadamard-folded files: which tensors have which rotation, by the prism.hadamard keys."""

from collections.abc import Mapping
from typing import Any

from moe_cpu.files.values import StoredList
from moe_cpu.weights.rotation import Rotation

_PREFIX = "prism.hadamard."
_CHOICES = frozendict(
    version=(1, 2),
    transform=("normalized-sylvester-walsh-hadamard",),
    axis=("input-last-dimension",),
    sign_mode=("identity", "explicit"),
)


class Folding:
    """A table that is looked up, such as the embedding, is folded as a matrix is."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._keys = {
            key.removeprefix(_PREFIX): metadata[key]
            for key in map(str, metadata)
            if key.startswith(_PREFIX)
        }
        lists = [self._keys.get(f"{kind}weight_names", []) for kind in ("", "inverse_")]
        self._names: set[str] | None = None
        if all(isinstance(names, list | tuple) for names in lists) and lists[0]:
            self._names = {str(name) for names in lists for name in names}
        self._by_width: dict[int, Rotation] = {}

    def rotation(self, name: str, shape: tuple[int, ...]) -> Rotation | None:
        """Raises ValueError if the tensor may be folded in a way that is not understood."""
        if self._names is None and self._keys and len(shape) > 1:
            raise ValueError(f"{_PREFIX}weight_names does not say which tensors are folded")
        if name not in (self._names or ()):
            return None
        if self._keys.get("gdn_v_grouped") and ".ssm_out." in name:
            raise ValueError(f"{_PREFIX}gdn_v_grouped also reorders its input")
        width = shape[-1]
        if width not in self._by_width:
            self._by_width[width] = self._of_width(width)
        return self._by_width[width]

    def check_written(self, name: str, shape: tuple[int, ...], actual: Rotation | None) -> None:
        """Raises ValueError if a file with these keys would give the tensor another meaning.

        Keys that the caller made may declare plain tensors folded. Those of a loaded model may not.
        """
        if actual is None and not isinstance(self._keys.get("weight_names"), StoredList):
            return
        if self.rotation(name, shape) != actual:
            raise ValueError(
                f"{name} has {'a' if actual else 'no'} Hadamard rotation, "
                f"which is not what the {_PREFIX}* keys say of it"
            )

    def _of_width(self, width: int) -> Rotation:
        for key, allowed in _CHOICES.items():
            if self._keys.get(key) not in allowed:
                raise ValueError(f"{_PREFIX}{key} is {self._keys.get(key)!r}, not one of {allowed}")
        try:
            signs = self._signs(width) if self._keys["sign_mode"] == "explicit" else None
            rotation = Rotation(self._keys["block_size"], signs)
        except (KeyError, TypeError) as error:
            raise ValueError(f"a {_PREFIX}* key is missing or of the wrong type: {error}") from None
        rotation.check_width(width)
        return rotation

    def _signs(self, width: int) -> Any:
        """sign_values holds the signs of each of the sign_widths in turn."""
        widths, values = list(self._keys["sign_widths"]), self._keys["sign_values"]
        if widths.count(width) != 1 or min(widths) < 1 or sum(widths) != len(values):
            raise ValueError(f"{_PREFIX}sign_widths and sign_values give no signs for {width}")
        start = sum(widths[: widths.index(width)])
        return values[start : start + width]
