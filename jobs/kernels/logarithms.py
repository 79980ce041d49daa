"""Java's `StrictMath` logarithms, bit for bit, so that `int(log(3, x))` has Spark's boundaries.

The result for a value that is not positive is undefined. Import this module lazily, because it loads Numba.
"""

import math

import numpy as np

from ctr_models.common.jit import FLOAT64S, compile_kernel

_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_LOG10_2_HIGH, _LOG10_2_LOW, _LOG10_E = 3.01029995663611771306e-01, 3.69423907715893078616e-13, 0.4342944819032518167
_ODD_COEFFICIENTS = (1.479819860511658591e-01, 1.818357216161805012e-01, 2.857142874366239149e-01, 0.666666666666673513)
_EVEN_COEFFICIENTS = (1.531383769920937332e-01, 2.222219843214978396e-01, 3.999999999940941908e-01)


@compile_kernel((FLOAT64S,))
def compute_log(values: np.ndarray) -> np.ndarray:
    results = values.copy()
    for row, value in enumerate(values):
        if not 0 < value < math.inf:
            continue
        mantissa, exponent = math.frexp(value)
        leading_bits = (np.float64(mantissa).view(np.int64) >> 32) & 0xFFFFF
        is_below_root = bool(leading_bits < 0x6A09C)
        # The value is 2**exponent * (1 + offset), with 1 + offset between sqrt(1/2) and sqrt(2).
        offset, exponent = mantissa * (1 + is_below_root) - 1, exponent - is_below_root
        ratio, low_part = offset / (2 + offset), exponent * _LN2_LOW
        square, half_square = ratio * ratio, 0.5 * offset * offset
        quartic, odd_terms, even_terms = square * square, 0.0, 0.0
        for coefficient in _ODD_COEFFICIENTS:
            odd_terms = odd_terms * quartic + coefficient
        for coefficient in _EVEN_COEFFICIENTS:
            even_terms = even_terms * quartic + coefficient
        series = square * odd_terms + quartic * even_terms
        if (leading_bits + 2) & 0xFFFFF < 3:
            correction = offset * offset * (0.5 - 1 / 3 * offset) - low_part
        elif 0x6147A <= leading_bits <= 0x6B851:
            correction = half_square - (ratio * (half_square + series) + low_part)
        else:
            correction = ratio * (offset - series) - low_part
        results[row] = exponent * _LN2_HIGH - (correction - offset)
    return results


def compute_log10(values: np.ndarray) -> np.ndarray:
    mantissas, exponents = np.frexp(values)
    is_above_one = exponents > 0
    mantissas, exponents = mantissas * (1 + is_above_one), exponents - is_above_one
    return exponents * _LOG10_2_LOW + _LOG10_E * compute_log(mantissas) + exponents * _LOG10_2_HIGH
