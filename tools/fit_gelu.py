"""Prints the coefficients in crates/kernels/src/gelu.rs, from the lowest power up."""

import math

import numpy as np


def fit(x: np.ndarray, y: np.ndarray, weights: np.ndarray, degree: int) -> list[str]:
    """A polynomial through (0, 0) whose largest weighted error is least, by Lawson's iteration."""
    powers = weights[:, None] * x[:, None] ** np.arange(1, degree + 1)
    emphasis = np.ones_like(x)
    for _ in range(500):
        root = np.sqrt(emphasis)
        terms = np.linalg.lstsq(root[:, None] * powers, root * weights * y, rcond=None)[0]
        emphasis *= np.abs(powers @ terms - weights * y)
        emphasis /= emphasis.sum()
    return [str(term) for term in terms.astype(np.float32)]


def main() -> None:
    a = np.linspace(0, 8, 4001)
    tail = np.array([math.erfc(each / math.sqrt(2)) / 2 for each in a])
    # The second term keeps the relative error small where fp16 can still show it.
    print("LOG_TAIL: -1.0,", ", ".join(fit(a, np.log2(tail) + 1, tail + 3e-4 * (a < 5) + 1e-6, 7)))
    f = np.linspace(-0.5, 0.5, 1001)
    print("POWER: 1.0,", ", ".join(fit(f, 2**f - 1, 2**-f, 5)))


if __name__ == "__main__":
    main()
