"""What each kind of device is good at. The CPU's row comes from the benchmark's sweep."""

from typing import NamedTuple

import jax


class Costs(NamedTuple):
    # A direct solver beats a Krylov run up to a short side of `base + per_pair * k`.
    direct_base: int = 96
    direct_per_pair: int = 6
    # Forming Aᴴ A beats two products per step up to such a short side, for a very tall array.
    gram_base: int = 400
    gram_per_pair: int = 16
    # It repays itself in the derivative's solve up to such a short side.
    stored_gram_base: int = 1000
    stored_gram_per_pair: int = 64
    # Below this many entries, the check on A costs more than Aᴴ A saves.
    least_gram_entries: int = 2048
    # Between these sizes, products with Aᴴ A cost less than the library calls of a Krylov basis.
    subspace_iteration_sizes: tuple[int, int] = (96, 200)
    # Up to this short side, a full SVD is cheaper than refining by iteration.
    direct_refinement: int = 128
    # Up to this k and short side, one basis for Aᴴ A beats two for A, even if A is square.
    one_sided_pairs: int = 24
    one_sided_size: int = 2000
    # An array is read once per block, so from this size on it wants these block widths, the wider
    # beyond this k. Narrow blocks need fewer products in all.
    streamed_size: int = 256
    array_blocks: tuple[int, int] = (8, 16)
    array_wide_from: int = 24
    # The largest core whose eigenpairs, and whose SVD, leave the BLAS threads asleep. Once awake,
    # they spin against XLA's for about 0.1 s.
    quiet_cores: tuple[int, int] | None = (63, 40)
    # Whether a Gram matrix is better summed over slabs of rows that stay in the cache.
    slabs: bool = True


CPU = Costs()
ACCELERATOR = Costs(array_blocks=(16, 32), array_wide_from=16, quiet_cores=None, slabs=False)


def current_costs() -> Costs:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
