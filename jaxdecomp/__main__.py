"""Decompose one matrix, and check the values and a gradient against `jnp.linalg`."""

import argparse
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdecomp as jd

Values = Callable[[Array], Array]


def movie_ratings(people: int = 2000, movies: int = 300, tastes: int = 12) -> np.ndarray:
    """Ratings from 1 to 5, made from a few hidden tastes and noise."""
    rng = np.random.default_rng(0)
    liking = rng.normal(size=(people, tastes)) / np.arange(1, tastes + 1)
    scores = liking @ rng.normal(size=(tastes, movies)) + rng.normal(0, 0.5, (people, movies))
    return np.clip(np.round(3 + scores), 1, 5)


def gram(a: Array) -> Array:
    tall = a if a.shape[0] >= a.shape[1] else a.T
    return jnp.matmul(tall.conj().T, tall, precision="highest")


def singular_values(a: Array) -> Array:
    # `svdvals` would reserve a square matrix on the long side.
    return jnp.linalg.svd(a, full_matrices=False, compute_uv=False)


def compare(name: str, a: Array, ours: Values, reference: Values) -> None:
    """Time `ours`, and compare the values and the gradient of their sum."""
    values = ours(a)  # outside `jit`, so that bad input raises
    start = time.perf_counter()
    ours(a).block_until_ready()
    milliseconds = 1e3 * (time.perf_counter() - start)

    def gradient(f: Values) -> Array:
        return jax.jit(jax.grad(lambda a: f(a).sum()))(a)

    def error(found: Array, expected: Array) -> str:
        difference = float(jnp.max(jnp.abs(found - expected)))
        return f"{difference / (float(jnp.max(jnp.abs(expected))) or 1):.0e}"

    print(f"\n{name}: {' '.join(f'{value:.5g}' for value in values[:5].tolist())}")
    print(
        f"  {milliseconds:.1f} ms; against jnp.linalg, values are off by "
        f"{error(values, reference(a))} and the gradient by "
        f"{error(gradient(ours), gradient(reference))}"
    )


def run(matrix: np.ndarray, k: int | None) -> None:
    if matrix.ndim != 2 or matrix.dtype.kind not in "biufc" or not matrix.size:
        raise ValueError(f"expected a matrix of numbers, got {matrix.dtype}{list(matrix.shape)}")
    a = jnp.asarray(matrix.astype(np.result_type(matrix.dtype, np.float32)))
    k = min(5, *a.shape) if k is None else k
    device = a.devices().pop()
    print(f"{a.dtype}{list(a.shape)}, k={k}, on {device.device_kind}, JAX {jax.__version__}")
    compare("Singular values", a, lambda a: jd.svd(a, k).S, lambda a: singular_values(a)[:k])
    compare(
        "Eigenvalues of the Gram matrix",
        gram(a),
        lambda g: jd.eigh(g, k).eigenvalues,
        lambda g: jnp.linalg.eigvalsh(g)[::-1][:k],
    )
    compare(
        "PCA variances",
        a,
        lambda a: jd.pca(a, k).explained_variance,
        lambda a: singular_values(a - a.mean(axis=0))[:k] ** 2 / (len(a) - 1),
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m jaxdecomp", description=__doc__)
    parser.add_argument("file", nargs="?", help="a .npy matrix; by default, generated ratings")
    parser.add_argument("-k", type=int, help="how many values to find (default 5)")
    options = parser.parse_args(arguments)
    try:
        if options.file is None:
            run(movie_ratings(), options.k)
        else:
            with open(options.file, "rb") as file:
                run(np.lib.format.read_array(file), options.k)
    except (OSError, ValueError, jd.ConvergenceError) as error:
        sys.exit(f"jaxdecomp: {options.file or 'ratings'}: {error}")


if __name__ == "__main__":
    main()
