import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

def best_scales(blocks: _Floats, scales: _Floats) -> None: ...
def pack_codes(blocks: _Floats, scales: _Floats, codes: NDArray[np.uint8]) -> None: ...
