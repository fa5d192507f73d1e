"""Decompose one matrix, and check the values and a gradient against `jnp.linalg`."""

import argparse
import sys
import time
from collections.abc import Callable
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdecomp as jd
from jaxdecomp._operators.convert import as_array

Values = Callable[[Array], Array]


def movie_ratings(people: int = 2000, movies: int = 300, tastes: int = 12) -> np.ndarray:
    """Ratings from 1 to 5, made from a few hidden tastes and noise."""
    rng = np.random.default_rng(0)
    liking = rng.normal(size=(people, tastes)) / np.arange(1, tastes + 1)
    scores = liking @ rng.normal(size=(tastes, movies)) + rng.normal(0, 0.5, (people, movies))
    return np.clip(np.round(3 + scores), 1, 5).astype(np.float32)


def gram(a: Array) -> Array:
    tall = a if a.shape[0] >= a.shape[1] else a.T
    return jnp.matmul(tall.conj().T, tall, precision="highest")


def centred(a: Array) -> Array:
    return a - a.mean(axis=0, keepdims=True)


def singular_values(a: Array) -> Array:
    # `svdvals` would reserve a square matrix on the long side.
    return jnp.linalg.svd(a, full_matrices=False, compute_uv=False)


def compare(name: str, a: Array, ours: Values, reference: Values, unit: Decimal) -> None:
    """Time `ours`, and compare the values, which are in that `unit`, and their sum's gradient."""
    values = ours(a)  # outside `jit`, so that bad input raises
    start = time.perf_counter()
    ours(a).block_until_ready()
    milliseconds = 1e3 * (time.perf_counter() - start)

    def gradient(f: Values) -> Array:
        return jax.jit(jax.grad(lambda a: f(a).sum()))(a)

    def error(found: Array, expected: Array) -> str:
        difference = float(jnp.max(jnp.abs(found - expected)))
        return f"{difference / (float(jnp.max(jnp.abs(expected))) or 1):.0e}"

    shown = (f"{Decimal(value) * unit if value else 0:.5g}" for value in values[:5].tolist())
    print(f"\n{name}: {' '.join(shown)}")
    print(
        f"  {milliseconds:.1f} ms; against jnp.linalg, values are off by "
        f"{error(values, reference(a))} and the gradient by "
        f"{error(gradient(ours), gradient(reference))}"
    )


def run(matrix: np.ndarray, k: int | None) -> None:
    if matrix.ndim != 2 or matrix.dtype.kind not in "biufc" or not matrix.size:
        raise ValueError(f"expected a matrix of numbers, got {matrix.dtype}{list(matrix.shape)}")
    matrix = matrix.astype(np.result_type(matrix.dtype, np.float32))
    # Over a power of two, which is exact, the squares that are compared below stay in range.
    exponent = int(np.frexp(np.abs(matrix).max())[1])
    matrix = np.ldexp(np.ascontiguousarray(matrix).view(matrix.real.dtype), -exponent).view(
        matrix.dtype
    )
    with jax.enable_x64(matrix.real.dtype.itemsize > 4):
        check(jnp.asarray(as_array(matrix)), k, Decimal(2) ** exponent)


def check(a: Array, k: int | None, unit: Decimal) -> None:
    k = min(5, *a.shape) if k is None else k
    device = a.devices().pop()
    print(f"{a.dtype}{list(a.shape)}, k={k}, on {device.device_kind}, JAX {jax.__version__}")
    compare("Singular values", a, lambda a: jd.svd(a, k).S, lambda a: singular_values(a)[:k], unit)
    compare(
        "Eigenvalues of the Gram matrix",
        gram(a),
        lambda g: jd.eigh(g, k).eigenvalues,
        lambda g: jnp.linalg.eigvalsh(g)[::-1][:k],
        unit**2,
    )
    compare(
        "PCA variances",
        a,
        lambda a: jd.pca(a, k).explained_variance,
        lambda a: singular_values(centred(centred(a)))[:k] ** 2 / (len(a) - 1),
        unit**2,
    )


def read(path: str) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return np.lib.format.open_memmap(path, "r")
    except Exception as error:  # a damaged header raises whatever Python's parser does
        raise ValueError(f"not a readable .npy file: {error}") from error


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m jaxdecomp", description=__doc__)
    parser.add_argument("file", nargs="?", help="a .npy matrix; by default, generated ratings")
    parser.add_argument("-k", type=int, help="how many values to find (default 5)")
    options = parser.parse_args(arguments)
    try:
        run(movie_ratings() if options.file is None else read(options.file), options.k)
    except (ValueError, jd.ConvergenceError) as error:
        sys.exit(" ".join(f"jaxdecomp: {options.file or 'ratings'}: {error}".split()))


if __name__ == "__main__":
    main()
