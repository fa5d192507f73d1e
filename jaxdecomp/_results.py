"""The results of `eigh` and `svd`.

Beside the pairs, each holds its subspace and core. They equal the pairs in value, but their
derivatives exist at ties, so `reconstruct` is built from them.
"""

from collections.abc import Callable, Iterator
from typing import Any

from jax import Array

from jaxdecomp._derivatives.matrix_function import (
    Samples,
    hermitian_function,
    sample,
    singular_function,
    singular_ratio,
)
from jaxdecomp._failure import Info, brief
from jaxdecomp._numerics.products import adjoint, matmul
from jaxdecomp._numerics.pytree import pytree
from jaxdecomp._numerics.rules import vanishing
from jaxdecomp._transforms import compiled, over_batch


class _Unpacks:
    """Unpacking and indexing over the fields that `jnp.linalg` returns."""

    _fields: tuple[str, ...]
    info: Info

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __repr__(self) -> str:
        fields = "".join(f"{name}={brief(getattr(self, name))}, " for name in self._fields)
        return f"{type(self).__name__}({fields}converged={brief(self.info.converged)})"


@pytree
class EighResult(_Unpacks):
    """Eigenpairs, with the wanted end first. Unpacks as `eigenvalues, eigenvectors`.

    Attributes:
        eigenvalues: `(..., k)`, real.
        eigenvectors: `(..., n, k)`, or for an operator on pytrees, that pytree with a last axis
            of k.
        info: an `Info`.

    >>> jd.eigh(jnp.diag(jnp.array([1.0, 3.0, 2.0])), 2)
    EighResult(eigenvalues=[3, 2], eigenvectors=float32[3, 2], converged=True)
    """

    eigenvalues: Array
    eigenvectors: Any
    info: Info
    _basis: Array
    _core: Array

    _fields = ("eigenvalues", "eigenvectors")

    def reconstruct(self, f: Callable[[Array], Array] | None = None) -> Array:
        """V f(Λ) Vᴴ, of shape `(..., n, n)`, with two exact derivatives even where values tie.

        `f` is any elementwise JAX function, and gradients reach what it closes over.

        >>> jd.eigh(jnp.eye(2) / 4).reconstruct(jax.lax.rsqrt).round().tolist()
        [[2.0, 0.0], [0.0, 2.0]]
        """
        samples = None if f is None else sample(f, self._core)
        return _hermitian_product(self._basis, self._core, samples)


@compiled
def _hermitian_product(basis: Array, core: Array, samples: Samples | None) -> Array:
    if samples is not None:
        core = over_batch(hermitian_function, core.shape[:-2])(samples, core)
    basis = basis.astype(core.dtype)
    return matmul(matmul(basis, core), adjoint(basis))


@pytree
class SVDResult(_Unpacks):
    """Singular triplets, largest first. Unpacks as `U, S, Vh`.

    Attributes:
        U: `(..., m, k)`. For an operator on pytrees, its output with a last axis of k.
        S: `(..., k)`, real.
        Vh: `(..., k, n)`. For an operator on pytrees, its input with a first axis of k.
        info: an `Info`.

    >>> jd.svd(jnp.array([[3.0, 0.0], [0.0, -4.0], [0.0, 0.0]]))
    SVDResult(U=float32[3, 2], S=[4, 3], Vh=float32[2, 2], converged=True)
    """

    U: Any
    S: Array
    Vh: Any
    info: Info
    _left: Array
    _core: Array
    _right: Array
    # With all triplets of a tall matrix, A V − U S (of a wide one, Aᴴ U − V Sᴴ). It is zero, but
    # its derivative holds what U cannot follow at zero singular values.
    _spill: Array | None

    _fields = ("U", "S", "Vh")

    def reconstruct(self, f: Callable[[Array], Array] | None = None) -> Array:
        """U f(S) Vh, of shape `(..., m, n)`, with two exact derivatives even where values tie.

        `f` is any elementwise JAX function, and gradients reach what it closes over.

        >>> polar = jd.svd(jnp.array([[2.0, 1.0], [-1.0, 2.0]])).reconstruct(jnp.ones_like)
        >>> bool(jnp.allclose(polar.T @ polar, jnp.eye(2), atol=1e-6))
        True
        """
        samples = None if f is None else sample(f, self._core)
        return _singular_product(self._left, self._core, self._right, self._spill, samples)


@compiled
def _singular_product(
    left: Array, core: Array, right: Array, spill: Array | None, samples: Samples | None
) -> Array:
    batch_shape, tall = core.shape[:-2], left.shape[-2] >= right.shape[-2]
    middle = core if samples is None else over_batch(singular_function, batch_shape)(samples, core)
    left, right = left.astype(middle.dtype), adjoint(right).astype(middle.dtype)
    long_factor = matmul(left, middle) if tall else matmul(middle, right)
    if spill is not None:
        spill = (spill if tall else adjoint(spill)).astype(middle.dtype)
        if samples is not None:
            ratio = over_batch(singular_ratio, batch_shape)(
                samples, core if tall else adjoint(core)
            )
            spill = matmul(spill, ratio) if tall else matmul(ratio, spill)
        long_factor += vanishing(spill)
    return matmul(long_factor, right) if tall else matmul(left, long_factor)
