"""Other libraries' solvers, each with its ladder of settings from cheap to costly."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg
from jax.experimental.sparse.linalg import lobpcg_standard

from benchmarks.harness import ON_CPU, Compiled, Ladder, Race, installed

TOLERANCES = (1e-1, 3e-2, 2e-2, 1e-2, 7e-3, 5e-3, 3e-3, 1e-3, 1e-4, 1e-5)
POWER_STEPS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 26, 32)


def our_ladder(function, *arguments) -> Ladder:
    """`function(*arguments, tol)` at falling tolerances. It compiles once."""
    compiled = Compiled(function, *arguments, np.float32(0))
    for tol in TOLERANCES:
        compiled.arguments = (*arguments, np.float32(tol))
        yield f"tol={tol:g}", compiled


def torch_tensor(a: np.ndarray):
    import torch

    return torch.from_numpy(a).to("cuda" if not ON_CPU and torch.cuda.is_available() else "cpu")


def sketch_ladders(k: int, run) -> list[Ladder]:
    """`run(width, steps)` for three widths of sketch, each with more and more power steps."""

    def ladder(width: int) -> Ladder:
        for steps in POWER_STEPS:
            yield f"{width} vectors, {steps} steps", lambda steps=steps: run(width, steps)

    return [ladder(width) for width in (2 * k, 3 * k, 4 * k)]


def torch_sketch(tensor, width: int, steps: int):
    import torch

    torch.manual_seed(0)
    return torch.svd_lowrank(tensor, width, steps)


def _scipy_ladder(run, **options) -> Ladder:
    def call(tol):
        with warnings.catch_warnings(action="ignore"):
            return run(tol=tol, rng=0, **options)

    label = "".join(f", {name}={value}" for name, value in options.items() if name == "ncv")
    for tol in (3e-1, 1e-1, 3e-2, 1e-2, 1e-3, 1e-4, 1e-6):
        yield f"tol={tol:g}{label}", lambda tol=tol: call(tol)


def enter_svd_peers(race: Race, a: np.ndarray, k: int) -> None:
    """Each peer computes vectors too, and returns its values."""
    single, small = a.ndim == 2, a.size <= 2**26
    if small or not ON_CPU and max(a.shape) <= 8192:
        full = Compiled(lambda a: jnp.linalg.svd(a, full_matrices=False), jnp.asarray(a))
        race.peer("jnp.linalg.svd", [("", lambda: full().S[..., :k])])
    if installed("torch"):
        tensor = torch_tensor(a)
        ladders = sketch_ladders(
            k, lambda width, steps: torch_sketch(tensor, width, steps)[1][..., :k]
        )
        race.peer("torch.svd_lowrank", *ladders)
    if single and small:
        for solver in ("arpack", "propack"):
            ladder = _scipy_ladder(
                lambda **o: scipy.sparse.linalg.svds(a, k, **o)[1], solver=solver
            )
            race.peer(f"SciPy svds ({solver.upper()})", ladder)
    if single and small and installed("sklearn"):
        from sklearn.utils.extmath import randomized_svd

        def run(width, steps):
            return randomized_svd(a, k, n_oversamples=width - k, n_iter=steps, random_state=0)[1]

        race.peer("scikit-learn randomized_svd", *sketch_ladders(k, run))
    if single and not ON_CPU and installed("cupy"):
        race.peer("CuPy svds", _cupy_ladder("svds", a, k, 1))


def _cupy_ladder(name: str, a: np.ndarray, k: int, values_at: int) -> Ladder:
    import cupy
    import cupyx.scipy.sparse.linalg

    solve, on_device = getattr(cupyx.scipy.sparse.linalg, name), cupy.asarray(a)
    for tol in TOLERANCES:
        yield f"tol={tol:g}", lambda tol=tol: solve(on_device, k, tol=tol)[values_at]


def enter_arpack(race: Race, a, k: int, which: str) -> None:
    def run(**options):
        return scipy.sparse.linalg.eigsh(a, k, which=which, **options)[0]

    race.peer("SciPy eigsh (ARPACK)", *(_scipy_ladder(run, ncv=n * k + 1) for n in (2, 3, 5)))


def enter_lobpcg(race: Race, a, k: int, step_counts, to_values=lambda values: values) -> None:
    """It finds the largest values of `a`, which `to_values` turns into those that are wanted."""
    start = jax.random.normal(jax.random.key(0), (a.shape[0], k + k // 2))

    def rung(steps: int):
        run = Compiled(lambda a, x: lobpcg_standard(lambda v: a @ v, x, steps, 0.0)[0], a, start)
        return f"{start.shape[1]} vectors, {steps} steps", lambda: to_values(run()[:k])

    race.peer("JAX lobpcg_standard", map(rung, step_counts))


def enter_eigh_peers(race: Race, a: np.ndarray, k: int) -> None:
    if a.size <= 2**26:
        enter_arpack(race, a, k, "LA")
    enter_lobpcg(race, jnp.asarray(a), k, POWER_STEPS[4:])
    if not ON_CPU and installed("cupy"):
        race.peer("CuPy eigsh", _cupy_ladder("eigsh", a, k, 0))


def enter_matfree(race: Race, a, k: int) -> None:
    """The k smallest values of `a`, by unrestarted Lanczos."""
    from matfree import decomp, eig

    def ladder() -> Ladder:
        start = jax.random.normal(jax.random.key(0), a.shape[:1])
        for depth in (200, 300, 400, 600):
            solve = eig.eigh_partial(decomp.tridiag_sym(depth, materialize=True))
            run = Compiled(lambda a, x, solve=solve: solve(lambda v: a @ v, x)[0], a, start)
            yield f"depth {depth}", lambda run=run: jnp.sort(run())[:k]

    race.peer("matfree", ladder())
