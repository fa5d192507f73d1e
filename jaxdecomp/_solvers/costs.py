"""What each kind of device takes for the steps that solvers are made of, in microseconds.

The CPU's row was measured on two cores, in float32. Only ratios matter, and
`python -m benchmarks sweep` checks the choices that they lead to. No accelerator has been measured.
"""

from typing import NamedTuple

import jax


class Costs(NamedTuple):
    operations: float = 400e3  # per microsecond, in a large product
    cached_bytes: float = 100e3  # read per microsecond, from an array that fits the cache
    streamed_bytes: float = 55e3  # and from one that does not
    cache: float = 24e6
    streamed_adjoint: float = 2.0  # times as long, for the product with its adjoint
    # Aᴴ A takes this share of the time of a general product.
    gram: float = 0.8
    # The small kernels of one Lanczos step, beside its product.
    step: float = 60.0
    # A full eigendecomposition takes `square * n² + cube * n³`, and an SVD `svd` times as long.
    eigh_square: float = 0.04
    eigh_cube: float = 1e-5
    svd: float = 2.0
    # An array takes no longer for this many vectors than for one.
    free_width: int = 4
    # The largest core whose eigenpairs, and whose SVD, leave the BLAS threads asleep. Once awake,
    # they spin against XLA's for about 0.1 s.
    quiet_cores: tuple[int, int] | None = (63, 40)

    def product(self, entries: int, width: int, words: int) -> float:
        """Of an array with `width` vectors. Each entry takes so many 32-bit `words`."""
        size = 4 * words * entries
        reading = size / (self.cached_bytes if size < self.cache else self.streamed_bytes)
        return max(reading, 2 * words * entries * width / self.operations)

    def eigh(self, n: int, words: int) -> float:
        return (self.eigh_square * n**2 + self.eigh_cube * n**3) * words**0.7


CPU = Costs()
ACCELERATOR = Costs(free_width=16, quiet_cores=None)


def current_costs() -> Costs:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
