"""KID (Bińkowski et al., 2018): squared MMD under the kernel (x·y / d + 1)³."""

import numpy as np
from jaxtyping import Float

_BLOCK = 512


def kernel_distance(
    x: Float[np.ndarray, "n features"], y: Float[np.ndarray, "m features"]
) -> tuple[float, float]:
    """Returns the unbiased estimate from all pairs, and its standard error.

    The error comes from the first-order jackknife. It is up to √2 too large if the sets are alike.
    """
    x, y = x.astype(float), y.astype(float)
    x_to_y, y_to_x = _kernel_sums(x, y)
    terms = [_mean_to_others(x) - x_to_y / len(y), _mean_to_others(y) - y_to_x / len(x)]
    variance = sum(4 * term.var(ddof=1) / len(term) for term in terms)
    return float(sum(term.mean() for term in terms)), float(np.sqrt(variance))


def _mean_to_others(x: Float[np.ndarray, "n features"]) -> Float[np.ndarray, " n"]:
    to_itself = (np.mean(x**2, axis=1) + 1) ** 3
    return (_kernel_sums(x, x)[0] - to_itself) / (len(x) - 1)


def _kernel_sums(
    x: Float[np.ndarray, "n features"], y: Float[np.ndarray, "m features"]
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " m"]]:
    """Returns the kernel matrix's row and column sums, computed block by block."""
    rows, columns = np.zeros(len(x)), np.zeros(len(y))
    for i in range(0, len(x), _BLOCK):
        scaled = x[i : i + _BLOCK] / x.shape[1]
        for j in range(0, len(y), _BLOCK):
            block = scaled @ y[j : j + _BLOCK].T
            block += 1
            block *= block * block
            rows[i : i + _BLOCK] += block.sum(axis=1)
            columns[j : j + _BLOCK] += block.sum(axis=0)
    return rows, columns
