from collections.abc import Callable, Sequence

from moe_cpu.weights.formats import Format

class UnknownBuildError(Exception): ...

def bind(find_address: Callable[[str], int], isa: str, formats: Sequence[Format]) -> None: ...
