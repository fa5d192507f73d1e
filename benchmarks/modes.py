"""The lowest modes of finite-element problems, in double precision, and other small ends."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, eigs, eigsh, lobpcg

import jaxdecomp as jd
from benchmarks import errors, peers
from benchmarks.harness import Row, jitted, seconds
from benchmarks.matrices import Draw, label
from jaxdecomp._operators.convert import as_operator


def _line(n: int, length: float) -> tuple:
    """Stiffness, mass and values of linear elements with n free nodes, and both ends fixed."""
    h, cosines = length / (n + 1), np.cos(np.pi * np.arange(1, n + 1) / (n + 1))
    band = partial(scipy.sparse.diags_array, offsets=[-1, 0, 1], shape=(n, n))
    return (
        band([-1.0, 2, -1]) / h,
        band([1.0, 4, 1]) * h / 6,
        6 / h**2 * (1 - cosines) / (2 + cosines),
    )


def box(sides: tuple[int, ...]) -> tuple:
    """The same for a box of square or cubic cells."""
    stiffness, mass, values = _line(sides[0], 1)
    for n in sides[1:]:
        k, m, line = _line(n, (n + 1) / (sides[0] + 1))
        stiffness = scipy.sparse.kron(stiffness, m) + scipy.sparse.kron(mass, k)
        mass, values = scipy.sparse.kron(mass, m), np.add.outer(values, line).ravel()
    return stiffness.tocsr(), mass.tocsr(), np.sort(values)


def _score(a, b, exact: np.ndarray, tol: float = 1e-10):
    floor = 64 * np.finfo(a.dtype).eps * abs(a).sum(axis=1).max() * (tol < 1e-6)

    def score(output) -> float:
        values, vectors = map(errors.wide, output)
        values, vectors = np.sort(values), vectors[:, np.argsort(values)]
        residuals = np.linalg.norm(a @ vectors - b @ vectors * values, axis=0)
        allowed = tol * exact * np.linalg.norm(b @ vectors, axis=0) + floor * np.linalg.norm(
            vectors, axis=0
        )
        return np.max([residuals / allowed, np.abs(values / exact - 1) / (10 * tol)])

    return score


def _lobpcg(a, b, exact: np.ndarray, start: np.ndarray, **options):
    """Its `tol` is absolute, for vectors with vᵀ B v = 1."""
    unit = exact[0] * b.diagonal().mean() ** 0.5
    solve = partial(lobpcg, a, B=b, largest=False, maxiter=1500, **options)
    return (
        (f"tol={tol:g}", lambda tol=tol: solve(X=start.copy(), tol=tol * unit))
        for tol in (1e-10, 1e-11)
    )


def modes(draw: Draw, sides: tuple[int, ...], k: int = 10) -> Row:
    a, b, values = box(
        (round(sides[0] * (draw.size(1000) / 1000) ** (0.5 / len(sides))),) * len(sides)
    )
    rivals = {
        "SciPy shift-invert": partial(eigsh, a.tocsc(), k, b.tocsc(), sigma=0, tol=1e-12, rng=0)
    }
    if len(sides) == 3:  # in two dimensions a factorisation is cheap
        rivals["SciPy LOBPCG"] = _lobpcg(a, b, values[:k], draw.normal(len(values), k, dtype=float))
    return Row(
        f"`eigh`, eager, lowest {len(sides)}-D finite-element modes, {label(a.shape, k, a.dtype)}",
        lambda: tuple(jd.eigh(a, k, b=b, which="smallest")),
        rivals,
        _score(a, b, values[:k]),
    )


def _shifted(draw: Draw, side: int, k: int, inside: bool) -> tuple:
    side = round(side * (draw.size(1000) / 1000) ** 0.5)
    a, b, values = box((side, side + 7))
    sigma = values[draw.size(300)] * 1.0001 * inside
    return a, b, sigma, np.sort(values[np.argsort(abs(values - sigma))[:k]])


def shifted(draw: Draw, side: int, k: int, inside: bool = False) -> Row:
    a, b, sigma, exact = _shifted(draw, side, k, inside)
    arpack = partial(eigsh, a.tocsc(), k, b.tocsc(), sigma=sigma, rng=0)
    where = "inside the spectrum" if inside else "0"
    return Row(
        f"`eigh`, eager, 2-D modes, `sigma` {where}, {label(a.shape, k, a.dtype)}",
        lambda: tuple(jd.eigh(a, k, b=b, sigma=sigma)),
        {"SciPy shift-invert": ((f"tol={x:g}", partial(arpack, tol=x)) for x in (1e-8, 1e-10, 0))},
        _score(a, b, exact),
    )


def shifted_array(draw: Draw, k: int = 8) -> Row:
    values = np.linspace(1, 0, draw.size(1500))
    a, sigma = draw.hermitian(values), 0.3001

    def plain(a):
        w, v = jnp.linalg.eigh(a)
        nearest = jnp.argsort(jnp.abs(w - sigma))[:k]
        return w[nearest], v[:, nearest]

    exact = values[np.argsort(abs(values - sigma))[:k]]
    return Row(
        f"`eigh`, `sigma` inside the spectrum, {label(a.shape, k)}",
        jitted(lambda a: tuple(jd.eigh(a, k, sigma=sigma)), a),
        {
            "plain": jitted(plain, a),
            "SciPy shift-invert": peers.ladder(partial(eigsh, a, k, sigma=sigma, rng=0)),
        },
        errors.of_eigenpairs(errors.wide(a), exact, 1, np.float32),
    )


def shifted_flow(draw: Draw, k: int = 6) -> Row:
    """Diffusion with a drift on a rectangle, whose values are known."""
    sides = draw.size(120), draw.size(130)
    parts = [
        scipy.sparse.diags_array([-1.01, 2, -0.99], offsets=[-1, 0, 1], shape=(n, n)) for n in sides
    ]
    lines = [2 - 2 * 0.9999**0.5 * np.cos(np.pi * np.arange(1, n + 1) / (n + 1)) for n in sides]
    a, exact = scipy.sparse.kronsum(*parts, "csc"), np.sort(np.add.outer(*lines), None)[:k]
    arpack = partial(eigs, a, k, sigma=0, rng=0)
    score = errors.of_eigenpairs(a, exact, 8, np.float64)
    return Row(
        f"`eig`, eager, a 2-D flow, `sigma` 0, {label(a.shape, k, a.dtype)}",
        lambda: tuple(jd.eig(a, k, sigma=0)),
        {"SciPy shift-invert": ((f"tol={x:g}", partial(arpack, tol=x)) for x in (1e-8, 1e-10, 0))},
        lambda found: score((np.real(found[0]), found[1])),
    )


def shifted_gradient(draw: Draw) -> str:
    parts = []
    with jax.enable_x64():
        for k in (6, 40):
            a, b, sigma, _ = _shifted(draw, 200, k, inside=False)
            matrices, load = (as_operator(a), as_operator(b)), draw.normal(a.shape[0], dtype=float)

            def solve(matrices, k=k, sigma=sigma):
                return jd.eigh(matrices[0], k, b=matrices[1], sigma=sigma)

            losses = (
                lambda x: jnp.sum(jnp.sqrt(solve(x).eigenvalues)),
                lambda x, load=load: jnp.sum((load @ solve(x).eigenvectors) ** 2),
            )
            calls = [solve, *(jax.grad(loss, allow_int=True) for loss in losses)]
            times = [seconds(x) for call in calls if (x := jitted(call, matrices))()]
            ratios = [f"{x / times[0]:.1f}" for x in times[1:]]
            parts.append(f"{ratios[0]} and {ratios[1]} for k={k}")
    return (
        "**A gradient near a shift,** with its call, takes so many times as long as the call "
        "alone, for a loss on the values and one on the vectors of about 40,000 unknowns: "
        f"{'; '.join(parts)}."
    )


def discriminants(draw: Draw) -> Row:
    n, k = draw.sizes(1000, 8)
    a, b = draw.hermitian(draw.spectrum(n)), draw.covariances(n) + np.eye(n, dtype=np.float32) / 100
    exact = scipy.linalg.eigvalsh(errors.wide(a), errors.wide(b))[-k:]

    def plain(a, b):
        divide = partial(jax.scipy.linalg.solve_triangular, jnp.linalg.cholesky(b), lower=True)
        values, vectors = peers.plain_eigh(divide(divide(a).T), k)
        return values, divide(vectors, trans=1)

    return Row(
        f"`eigh` with `b`, {label(a.shape, k)}",
        jitted(lambda a, b: tuple(jd.eigh(a, k, b=b)), a, b),
        {
            "plain": jitted(plain, a, b),
            "SciPy": partial(scipy.linalg.eigh, a, b, subset_by_index=(n - k, n - 1)),
        },
        _score(a, b, exact, 1e-4),
    )


def null_vectors(draw: Draw) -> Row:
    a = draw.normal(draw.size(10_000), 16, 9)
    a[..., -1] = a[..., :-1].sum(axis=-1) + 0.01 * a[..., -1]
    score = errors.of_arrays(np.linalg.svd(errors.wide(a))[2][:, -1] ** 2, 1e-5)
    return Row(
        f"`svd`, smallest of {label(a.shape, 1)}",
        jitted(lambda a: jd.svd(a, 1, which="smallest").Vh[:, 0] ** 2, a),
        {"plain": jitted(lambda a: peers.plain_svd(a)[2][:, -1] ** 2, a)},
        score,
    )


def preconditioned(draw: Draw, n: int = 31, k: int = 10) -> str:
    """Products with A, given one two-grid cycle or an exact factorisation by axes."""
    a, b, values = box((n,) * 3)
    line, basis = scipy.linalg.eigh(*(x.toarray() for x in _line(n, 1)[:2]))
    spectrum = line[:, None, None] + line[:, None] + line
    coarse = np.where(spectrum <= 3 * line[n // 4], 1 / spectrum, 0)

    def by_modes(xp, weights, v):
        for turn, factor in ((basis, weights), (basis.T, 1)):
            v = (
                xp.einsum("ijk,ia,jb,kc->abc", v.reshape(n, n, n), turn, turn, turn, optimize=True)
                * factor
            )
        return v.ravel()

    def two_grid(xp, product, v):
        smooth = 0.8 / a.diagonal()
        x = smooth * v
        x = x + by_modes(xp, coarse, v - product(x))
        return x + smooth * (v - product(x))

    parts, score = [], _score(a, b, values[:k])
    with jax.enable_x64():
        on_device = as_operator(a)
        for name, host, device in (
            ("an exact solve", *(partial(by_modes, xp, 1 / spectrum) for xp in (np, jnp))),
            (
                "a two-grid cycle",
                partial(two_grid, np, a.dot),
                partial(two_grid, jnp, lambda x: on_device.matmul(x[:, None])[:, 0]),
            ),
        ):
            result, columns = jd.eigh(a, k, b=b, which="smallest", preconditioner=device), []
            counted = LinearOperator(
                a.shape, lambda x, seen=columns: (seen.append(1), a @ x)[1], dtype=float
            )
            inverse = LinearOperator(a.shape, lambda x, host=host: host(x.ravel()), dtype=float)
            for _, call in _lobpcg(
                counted, b, values[:k], draw.normal(n**3, k, dtype=float), M=inverse
            ):
                columns.clear()
                if score(call()) <= 1:
                    break
            parts.append(f"{int(result.info.matvecs)} against {len(columns)} with {name}")
    return (
        f"**Preconditioners.** The {k} lowest modes of {n**3:,} finite-element unknowns take "
        f"so many products with A, ours against SciPy's `lobpcg`: {', and '.join(parts)}."
    )


def scaling(draw: Draw) -> str:
    parts = []
    with jax.enable_x64():
        for n in (31, 67):
            a, b = map(as_operator, box((n,) * 3)[:2])
            solve = (
                jax.jit(lambda a, b: jd.eigh(a, 10, b=b, which="smallest")).lower(a, b).compile()
            )
            start = time.perf_counter()
            assert solve(a, b).info.converged
            size = solve.memory_analysis().temp_size_in_bytes / (a.data.size + b.data.size)
            parts.append(
                f"{size:.0f} bytes and {time.perf_counter() - start:.1f} s at {n**3:,} unknowns"
            )
    return f"**Finite elements** take, per stored entry and in all, {', and '.join(parts)}."


WORKLOADS = {
    "cube-double": partial(modes, sides=(31, 31, 31)),
    "square-double": partial(modes, sides=(173, 173)),
    "shift-small-double": partial(shifted, side=100, k=6),
    "shift-inside-double": partial(shifted, side=200, k=16, inside=True),
    "shift-many-double": partial(shifted, side=200, k=40),
    "shift-large-double": partial(shifted, side=450, k=10),
    "shift-array": shifted_array,
    "shift-flow-double": shifted_flow,
    "discriminants": discriminants,
    "null-vectors": null_vectors,
}
STUDIES = {"preconditioned": preconditioned, "scaling": scaling, "shift-gradient": shifted_gradient}
