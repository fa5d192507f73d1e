"""How many components the data supports.

See Minka, "Automatic choice of dimensionality for PCA" (2000).
"""

import numpy as np
from scipy.special import gammaln


def most_probable_rank(variances: np.ndarray, samples: int) -> int:
    """The k from 1 to d − 1 with the most evidence, by Laplace's approximation.

    `variances` are all d, in falling order, with zeros for those that are rounding error.
    """
    d, resolved, eps = (
        len(variances),
        int(np.count_nonzero(variances)),
        np.finfo(variances.dtype).eps,
    )
    if resolved < d or d == 1:  # the evidence for a rank that leaves no noise has no bound
        return max(resolved, 1)
    values, k = variances.astype(np.float64) / variances[0], np.arange(1, d)
    noise = np.cumsum(values[::-1])[::-1][1:] / (d - k)
    logs = np.cumsum(np.log(values))[:-1]

    def log_gaps(larger: np.ndarray, smaller: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(larger - smaller, eps * larger))

    # The curvature along a turn of a kept axis i towards j is n (λᵢ − λⱼ)(λᵢ − λ̂ⱼ) / (λᵢ λ̂ⱼ), where
    # λ̂ⱼ is the noise if j is not kept.
    gaps = np.triu(log_gaps(values[:, None], values), 1)
    to_noise = np.tril(log_gaps(values, noise[:, None])).sum(axis=1)
    turns = k * d - k * (k + 1) / 2
    curvature = np.cumsum(gaps.sum(axis=1) + gaps.sum(axis=0))[:-1] + turns * np.log(samples)
    curvature += (d - k) * (to_noise - k * np.log(noise)) - (d - 1) * logs
    halves = (d - k + 1) / 2
    prior = np.cumsum(gammaln(halves) - halves * np.log(np.pi) - np.log(2))
    likelihood = -samples / 2 * (logs + (d - k) * np.log(noise))
    volume = (turns + k) * np.log(2 * np.pi) - curvature - k * np.log(samples)
    return int(np.argmax(prior + likelihood + volume / 2)) + 1
