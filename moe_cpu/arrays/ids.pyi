import numpy as np
from numpy.typing import NDArray

def narrow_ids(wide: NDArray[np.int64], narrow: NDArray[np.int32], experts: int) -> int: ...
