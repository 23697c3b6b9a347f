"""The float types that model files hold biases and scales in."""

import numpy as np
from numpy.typing import NDArray


def to_singles(type_name: str, raw: NDArray[np.uint8]) -> NDArray[np.float32]:
    if type_name == "BF16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw.view(np.float16 if type_name == "F16" else np.float32).astype(np.float32)
