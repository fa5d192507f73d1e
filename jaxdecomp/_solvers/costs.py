"""What each kind of device takes for the steps that solvers are made of, in microseconds.

The CPU's row was measured on two cores, in float32. Only ratios matter, and
`python -m benchmarks sweep` checks the choices that they lead to. The accelerator's row is an
estimate for a data-centre GPU, from published figures.
`python -m benchmarks.accelerator` measures it.
"""

from typing import NamedTuple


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
    # A full eigendecomposition takes `linear * n + square * n² + cube * n³`, and an SVD `svd` times
    # as long. The members of a batch share the first term, and up to `side_by_side` share a step.
    side_by_side: int = 4
    eigh_linear: float = 0.0
    eigh_square: float = 0.04
    eigh_cube: float = 1e-5
    svd: float = 2.0
    # An array takes no longer for this many vectors than for one.
    free_width: int = 4
    # The largest core whose eigenpairs, and whose SVD, leave the BLAS threads asleep. Once awake,
    # they spin against XLA's for about 0.1 s.
    quiet_cores: tuple[int, int] | None = (63, 40)
    # Whether the host waits for the device at each branch, and each loop whose length is not fixed.
    host_waits: bool = False
    # A fallback takes seconds to compile. So the direct one has another before it only if it would
    # take this long: the first figure for a common failure, the second for a rare one.
    worth_refining: float = 20e3
    worth_iterating: float = 300e3

    def product(self, entries: int, width: int, words: int) -> float:
        """Of an array with `width` vectors. Each entry takes so many 32-bit `words`."""
        size = 4 * words * entries
        reading = size / (self.cached_bytes if size < self.cache else self.streamed_bytes)
        return max(reading, 2 * words * entries * width / self.operations)

    def eigh(self, n: int, words: int, count: int = 1) -> float:
        """For each member of a batch of `count`."""
        terms = self.eigh_linear * n / count, self.eigh_square * n**2, self.eigh_cube * n**3
        return sum(terms) * words**0.7


CPU = Costs()
ACCELERATOR = Costs(
    operations=40e6,
    cached_bytes=3e6,
    streamed_bytes=2.5e6,
    cache=40e6,
    streamed_adjoint=1.0,
    gram=0.5,
    step=130.0,
    side_by_side=256,
    eigh_linear=9.0,
    eigh_square=1.5e-3,
    eigh_cube=6e-7,
    svd=4.0,
    free_width=32,
    quiet_cores=None,
    host_waits=True,
    worth_refining=50e3,
    worth_iterating=50e3,
)
