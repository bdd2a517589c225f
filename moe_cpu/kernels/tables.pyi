import numpy as np
from numpy.typing import NDArray

def dequantize(
    matrices: NDArray[np.uint8],
    type_name: str,
    width: int,
    out: NDArray[np.float32],
    column_stride: int = 0,
) -> None: ...
