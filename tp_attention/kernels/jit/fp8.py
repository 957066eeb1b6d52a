"""Arithmetic on the bits of a float32, for K and V in fp8 with a power of two for each vector.

The format is that of `cache.layer.to_fp8`.
"""

import triton
import triton.language as tl

_MANTISSA_BITS = tl.constexpr(23)
_EXPONENT_BIAS = tl.constexpr(127)
_FP8_MANTISSA_BITS = tl.constexpr(3)
_FP8_MIN_EXPONENT = tl.constexpr(-6)  # below it, fp8's numbers are evenly spaced

MIN_EXPONENT = tl.constexpr(-126)  # of a normal float32
# A scaled tensor's largest magnitude lies between two to this power and two to the next.
FP8_TOP_EXPONENT = tl.constexpr(7)
FLOAT16_TOP_EXPONENT = tl.constexpr(14)


@triton.jit
def two_to(exponent: tl.tensor) -> tl.tensor:
    """Return exactly 2 ** exponent in float32, for an int32 exponent."""
    return ((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).to(tl.float32, bitcast=True)


@triton.jit
def scaling_exponent(x: tl.tensor, TOP_EXPONENT: tl.constexpr) -> tl.tensor:
    """Find the power of two that divides float32 `x` so that its peak has `TOP_EXPONENT`."""
    peak = tl.max(tl.abs(x))
    biased_exponent = peak.to(tl.int32, bitcast=True) >> _MANTISSA_BITS
    return tl.maximum(biased_exponent - (_EXPONENT_BIAS + TOP_EXPONENT), MIN_EXPONENT)


@triton.jit
def round_to_fp8(x: tl.tensor) -> tl.tensor:
    """Round float32 `x` to the nearest numbers that fp8 has, so that a later cast is exact.

    The cast alone would not do: Triton's interpreter loses the carry when it rounds.
    """
    biased_exponent = tl.abs(x).to(tl.int32, bitcast=True) >> _MANTISSA_BITS
    biased_exponent = tl.maximum(biased_exponent, _EXPONENT_BIAS + _FP8_MIN_EXPONENT)
    # Adding 1.5 × a large power of two pushes the bits that fp8 lacks out of the mantissa.
    large_exponent = biased_exponent + (_MANTISSA_BITS - _FP8_MANTISSA_BITS)
    large_bits = (large_exponent << _MANTISSA_BITS) | (1 << 22)  # the mantissa's top bit is 0.5
    large = large_bits.to(tl.float32, bitcast=True)
    return (x + large) - large
