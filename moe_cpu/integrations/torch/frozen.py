"""The `weight` of a packed module: a tensor that can be read like any other, and not written."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

REFUSAL = (
    "packed weights are read-only. To change or train a module's weights, or to merge an adapter "
    "into them, first replace the module with module.unpacked()"
)


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to the frozen tensors among an operator's arguments."""
    if isinstance(value, FrozenTensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [_each(function, item) for item in value]
    if isinstance(value, dict):
        return {key: _each(function, item) for key, item in value.items()}
    return value


class FrozenTensor(torch.Tensor):
    """It has a shape, a dtype and a device at no cost. Each operator on it calls `read` anew.

    A plain copy would accept writes, such as peft's merge, and lose them without a word.
    """

    read: Callable[[], torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, read: Callable[[], torch.Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=torch.device("cpu")
        )
        tensor.read = lambda: read().to(dtype).contiguous()
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords, parameters = keywords or {}, operator._schema.arguments
        given = dict(zip((p.name for p in parameters), arguments, strict=False)) | keywords
        for parameter in parameters:
            if parameter.alias_info and parameter.alias_info.is_write:
                _each(cls._refuse, given.get(parameter.name))

        def run(values: Callable[[FrozenTensor], torch.Tensor] = lambda t: t.read()) -> Any:
            return operator(*_each(values, arguments), **_each(values, keywords))

        if not operator.is_view:
            return run()
        views = run(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))
        if isinstance(views, torch.Tensor):
            return cls(run, views.shape, views.dtype)
        return [cls(lambda i=i: run()[i], v.shape, v.dtype) for i, v in enumerate(views)]  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            self._refuse()
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> torch.Tensor:
        self.requires_grad = mode
        return self

    def numpy(self, *, force: bool = False) -> Any:
        values = self.read().numpy()
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self.read().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"FrozenTensor({self.read()!r})"

    def _refuse(self) -> None:
        raise RuntimeError(REFUSAL)
