"""Descriptions of narrow number formats, by which callers name a kind of weights."""

from dataclasses import dataclass
from types import SimpleNamespace


@dataclass(frozen=True)
class ScalarType:
    """An integer has no exponent bits. A stored code is its value plus `bias`."""

    exponent: int
    mantissa: int
    signed: bool
    bias: int = 0
    finite_only: bool = False
    has_nan_code: bool = True

    @classmethod
    def int_(cls, size_bits: int, bias: int | None = None) -> "ScalarType":
        return cls(0, size_bits - 1, True, bias or 0)

    @classmethod
    def uint(cls, size_bits: int, bias: int | None = None) -> "ScalarType":
        return cls(0, size_bits, False, bias or 0)

    @classmethod
    def float_IEEE754(cls, exponent: int, mantissa: int) -> "ScalarType":
        return cls(exponent, mantissa, True)

    @property
    def size_bits(self) -> int:
        return self.exponent + self.mantissa + self.signed

    def is_signed(self) -> bool:
        return self.signed

    def is_integer(self) -> bool:
        return self.exponent == 0

    def is_floating_point(self) -> bool:
        return self.exponent > 0

    def has_bias(self) -> bool:
        return self.bias != 0

    def has_infs(self) -> bool:
        return self.is_floating_point() and not self.finite_only

    def has_nans(self) -> bool:
        return self.is_floating_point() and self.has_nan_code

    def max(self) -> float:
        if self.is_integer():
            return (1 << self.mantissa) - 1 - self.bias
        steps_below_two = 2 if self.finite_only and self.has_nan_code else 1
        return (2 - steps_below_two * 2.0**-self.mantissa) * 2.0 ** ((1 << self.exponent - 1) - self.has_infs())

    def min(self) -> float:
        if self.is_floating_point():
            return -self.max()
        return (-1 << self.mantissa if self.signed else 0) - self.bias

    def __str__(self) -> str:
        if self.is_integer():
            return f"{'' if self.signed else 'u'}int{self.size_bits}{f'b{self.bias}' if self.bias else ''}"
        suffix = ("fn" if self.has_nan_code else "f") if self.finite_only else ""
        return f"float{self.size_bits}_e{self.exponent}m{self.mantissa}{suffix}"


_INTEGERS = [
    *map(ScalarType.int_, (4, 8)),
    *map(ScalarType.uint, (4, 8)),
    *(ScalarType.uint(n, 1 << n - 1) for n in (2, 3, 4, 8)),
]
_FLOATS = [ScalarType(4, 3, True, 0, True), ScalarType(5, 2, True), ScalarType(3, 2, True, 0, True, False)]

scalar_types = SimpleNamespace(
    **{str(kind): kind for kind in _INTEGERS + _FLOATS},
    float16=ScalarType(5, 10, True),
    bfloat16=ScalarType(8, 7, True),
)
