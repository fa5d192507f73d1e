"""The benchmark's inputs. Nothing here is stored in the repository."""

import functools
import zlib

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.spatial

from benchmarks.errors import wide

# For each distilgpt2 tensor: its shape, and its singular values at a few ranks. Interpolating
# those gives a stand-in with the same difficulty, for machines without a network.
RANKS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 700, 768)
WEIGHT = (768, 3072), (31.9, 21.9, 19.6, 16.5, 14.8, 12.7, 10.9, 9.08, 7.21, 4.82, 3.23, 0.897)
EMBEDDINGS = (50257, 768), (459, 83.1, 73.4, 60.2, 52.1, 45.2, 39.6, 34.0, 26.3, 20.1, 14.0, 0.168)


@functools.cache
def _downloaded(name: str) -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    path = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    with safe_open(path, "numpy") as tensors:
        return tensors.get_tensor(f"transformer.{name}")


class Draw:
    """One workload's sizes, spectra and entries. Seed 0 keeps every size as it is written."""

    def __init__(self, seed: int, workload: str, generated: bool) -> None:
        self.seed, self.generated = seed, generated
        self.rng = np.random.default_rng([seed, zlib.crc32(workload.encode())])

    def size(self, usual: int) -> int:
        """Within a factor of √2 of the usual one."""
        return max(1, round(usual * 2 ** self.rng.uniform(-0.5, 0.5))) if self.seed else usual

    def sizes(self, *usual: int) -> tuple[int, ...]:
        return tuple(map(self.size, usual))

    def spectrum(self, length: int) -> np.ndarray:
        return np.arange(1, length + 1) ** -(self.rng.uniform(0.3, 0.8) if self.seed else 0.5)

    def normal(self, *shape: int, dtype=np.float32) -> np.ndarray:
        values = self.rng.standard_normal(shape, np.finfo(dtype).dtype)
        if np.issubdtype(dtype, np.complexfloating):
            return values + 1j * self.rng.standard_normal(shape, values.dtype)
        return values

    def _orthonormal(self, rows: int, columns: int, dtype) -> np.ndarray:
        return scipy.linalg.qr(self.normal(rows, columns, dtype=dtype), mode="economic")[0]

    def with_values(self, shape: tuple[int, int], values: np.ndarray, dtype=np.float32):
        left, right = (self._orthonormal(n, len(values), dtype) for n in shape)
        return (left * values.astype(dtype)) @ right.T

    def hermitian(self, values: np.ndarray, dtype=np.float32) -> np.ndarray:
        vectors = self._orthonormal(len(values), len(values), dtype)
        matrix = (vectors * values.astype(dtype)) @ vectors.conj().T
        return (matrix + matrix.conj().T) / 2

    def table(self, *shape: int) -> np.ndarray:
        """Gaussian rows, with correlated columns whose spectrum decays."""
        if shape[-1] > shape[-2]:
            return self.table(*shape[:-2], shape[-1], shape[-2]).mT.copy()
        return self.normal(*shape) @ self.with_values(shape[-1:] * 2, self.spectrum(shape[-1]))

    def covariances(self, *shape: int) -> np.ndarray:
        rows = self.table(*shape[:-1], 4 * shape[-1], shape[-1])
        return rows.mT @ rows / np.float32(4 * shape[-1])

    def weight(self, embeddings: bool = False) -> np.ndarray:
        """Of distilgpt2. The seed picks the layer."""
        shape, knots = EMBEDDINGS if embeddings else WEIGHT
        if self.generated:
            logs = np.interp(np.log(np.arange(1, 769)), np.log(RANKS), np.log(knots))
            return self.with_values(shape, np.exp(logs))
        layer = f"h.{(2 + self.seed) % 6}.mlp.c_{'proj' if self.seed % 2 else 'fc'}"
        return _downloaded(f"{'wte' if embeddings else layer}.weight")

    def neighbour_laplacian(self, n: int) -> scipy.sparse.csr_array:
        """Of the 10-nearest-neighbour graph on uniform points in the unit cube."""
        points = self.rng.random((n, 3))
        neighbours = scipy.spatial.KDTree(points).query(points, 11)[1][:, 1:]
        return _normalized_laplacian(n, np.repeat(np.arange(n), 10), neighbours.ravel())

    def power_law_laplacian(self, n: int) -> scipy.sparse.csr_array:
        """Each node links to 5 others, drawn with probability ∝ rank^-0.8, so some are hubs."""
        return _normalized_laplacian(n, np.repeat(np.arange(n), 5), self._zipf(n, 5 * n, 0.8))

    def word_counts(self, documents: int, words: int, length: int) -> scipy.sparse.csr_array:
        """A term-count matrix whose word frequencies follow Zipf's law."""
        drawn = self._zipf(words, documents * length, 1)
        rows = np.repeat(np.arange(documents, dtype=np.int32), length)
        counts = scipy.sparse.csr_array((np.ones(len(rows)), (rows, drawn)), (documents, words))
        return counts.log1p().astype(np.float32)

    def _zipf(self, kinds: int, count: int, exponent: float) -> np.ndarray:
        chance = np.arange(1.0, kinds + 1) ** -exponent
        return self.rng.choice(kinds, count, p=chance / chance.sum()).astype(np.int32)


def _normalized_laplacian(n: int, heads: np.ndarray, tails: np.ndarray) -> scipy.sparse.csr_array:
    ends = heads.astype(np.int32), tails.astype(np.int32)
    edges = scipy.sparse.csr_array((np.ones(len(heads)), ends), (n, n))
    edges = ((edges + edges.T) > 0).astype(np.float64)
    scale = scipy.sparse.diags_array(edges.sum(axis=1) ** -0.5)
    return (scipy.sparse.eye_array(n) - scale @ edges @ scale).tocsr().astype(np.float32)


def singular_values(a: np.ndarray, k: int | None) -> np.ndarray:
    """The k largest, in double precision."""
    tall = wide(a) if a.shape[-2] >= a.shape[-1] else wide(a).mT
    if k is None:
        return np.linalg.svdvals(tall)
    return np.sqrt(np.linalg.eigvalsh(tall.conj().mT @ tall)[..., ::-1][..., :k])


def label(shape: tuple[int, ...], k: int | None = None, dtype=np.float32) -> str:
    count = f"{shape[0]:,} of " if len(shape) > 2 else ""
    kind = "" if dtype == np.float32 else f", {np.dtype(dtype)}"
    return f"{count}{shape[-2]}×{shape[-1]}{'' if k is None else f', k={k}'}{kind}"
