"""The names of gates and backends."""

from enum import Enum


class KernelBackendMoE(Enum):
    """All three run the same kernels here."""

    scattermoe = "scattermoe"
    torch = "torch"
    sonicmoe = "sonicmoe"


class ActivationType(Enum):
    SWIGLU = "swiglu"
    GEGLU = "geglu"
    REGLU = "reglu"
    RELU_SQ = "relu_sq"
    RELU = "relu"
    GELU = "gelu"
    SILU = "silu"


def is_glu(activation_type: ActivationType) -> bool:
    return activation_type in (ActivationType.SWIGLU, ActivationType.GEGLU, ActivationType.REGLU)
