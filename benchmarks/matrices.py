"""The benchmark's inputs, all float32. Nothing here is stored in the repository."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.spatial

# For each distilgpt2 tensor: its shape, and its singular values at a few ranks. Interpolating
# those gives a stand-in with the same difficulty, for machines without a network.
RANKS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 700, 768)
WEIGHTS = {
    "h.2.mlp.c_fc.weight": (
        (768, 3072),
        (31.9, 21.9, 19.6, 16.5, 14.8, 12.7, 10.9, 9.08, 7.21, 4.82, 3.23, 0.897),
    ),
    "wte.weight": (
        (50257, 768),
        (459, 83.1, 73.4, 60.2, 52.1, 45.2, 39.6, 34.0, 26.3, 20.1, 14.0, 0.168),
    ),
}


@functools.cache
def transformer_weight(name: str, generated: bool) -> np.ndarray:
    shape, knots = WEIGHTS[name]
    if generated:
        ranks = np.log(np.arange(1, min(shape) + 1))
        logs = np.interp(ranks, np.log(RANKS), np.log(knots))
        return with_singular_values(shape, np.exp(logs))
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    path = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    with safe_open(path, "numpy") as tensors:
        return tensors.get_tensor(f"transformer.{name}")


def _orthonormal(seed: int, rows: int, columns: int) -> jax.Array:
    return jnp.linalg.qr(jax.random.normal(jax.random.key(seed), (rows, columns)))[0]


def with_singular_values(shape: tuple[int, int], values: np.ndarray) -> np.ndarray:
    left, right = (_orthonormal(seed, n, len(values)) for seed, n in enumerate(shape))
    return np.array(jnp.matmul(left * values, right.T, precision="highest"))


def with_eigenvalues(values: np.ndarray) -> np.ndarray:
    vectors = _orthonormal(0, len(values), len(values))
    matrix = jnp.matmul(vectors * values, vectors.T, precision="highest")
    return np.array((matrix + matrix.T) / 2)


def slow_decay(length: int) -> np.ndarray:
    return np.arange(1, length + 1) ** -0.5


def decaying_columns(*shape: int) -> np.ndarray:
    """Gaussian entries, with column i scaled by i^-0.5."""
    noise = np.random.default_rng(0).standard_normal(shape, np.float32)
    return noise * slow_decay(shape[-1]).astype(np.float32)


def singular_values(a: np.ndarray, k: int) -> np.ndarray:
    """The k largest, from the Gram matrix in float64."""
    tall = a.astype(np.float64) if a.shape[-2] >= a.shape[-1] else a.astype(np.float64).mT
    return np.sqrt(np.linalg.eigvalsh(tall.mT @ tall)[..., ::-1][..., :k])


def _normalized_laplacian(n: int, heads: np.ndarray, tails: np.ndarray) -> scipy.sparse.csr_array:
    edges = scipy.sparse.csr_array((np.ones(len(heads)), (heads, tails)), (n, n))
    edges = ((edges + edges.T) > 0).astype(np.float64)
    scale = scipy.sparse.diags_array(edges.sum(axis=1) ** -0.5)
    return (scipy.sparse.eye_array(n) - scale @ edges @ scale).tocsr().astype(np.float32)


def neighbour_laplacian(n: int) -> scipy.sparse.csr_array:
    """Of the 10-nearest-neighbour graph on uniform points in the unit cube."""
    points = np.random.default_rng(0).random((n, 3))
    neighbours = scipy.spatial.KDTree(points).query(points, 11)[1][:, 1:]
    return _normalized_laplacian(n, np.repeat(np.arange(n), 10), neighbours.ravel())


def power_law_laplacian(n: int) -> scipy.sparse.csr_array:
    """Each node links to 5 others, drawn with probability ∝ rank^-0.8, so a few become hubs."""
    chance = np.arange(1, n + 1) ** -0.8
    targets = np.random.default_rng(0).choice(n, 5 * n, p=chance / chance.sum())
    return _normalized_laplacian(n, np.repeat(np.arange(n), 5), targets)


def word_counts(documents: int, words: int, length: int) -> scipy.sparse.csr_array:
    """A term-count matrix whose word frequencies follow Zipf's law."""
    chance = 1 / np.arange(1, words + 1)
    drawn = np.random.default_rng(0).choice(words, documents * length, p=chance / chance.sum())
    rows = np.repeat(np.arange(documents), length)
    counts = scipy.sparse.csr_array((np.ones(len(rows)), (rows, drawn)), (documents, words))
    return counts.log1p().astype(np.float32)
