"""The results of `eigh`, `eig` and `svd`.

Beside the pairs, each holds its subspace and core. Their vectors are the same up to sign, but have
derivatives at ties, so `reconstruct` is built from them.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdecomp._backend import get_rows, xp
from jaxdecomp._failure import Info, brief
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.manual import varying_axes
from jaxdecomp._jax.program import Program, trace
from jaxdecomp._jax.pytree import pytree
from jaxdecomp._jax.transforms import over_batch
from jaxdecomp._linalg.diagonal import scaled
from jaxdecomp._linalg.products import adjoint, matmul
from jaxdecomp._operators.base import Operator
from jaxdecomp._subspace.matrix_function import Curve, hermitian_function, two_sided_product
from jaxdecomp._subspace.subspace import Subspace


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

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (
            "_errors" not in state and "_core" in state
        ):  # format 1 has one error bound for all values
            sizes = abs(state["S" if "S" in state else "eigenvalues"])
            bound = jnp.finfo(sizes.dtype).eps * (sizes + sizes.max(axis=-1, keepdims=True))
            state = state | {"_errors": bound}
        vars(self).update(state)


def _traced(f: Callable[[Array], Array] | None, errors: Array) -> Program | None:
    """`f` on one member's values, as a pytree whose leaves are all that it closes over."""

    def heights(x: Array) -> Array:
        assert f is not None
        y = jnp.asarray(f(x))
        if y.shape not in (x.shape, ()):
            raise ValueError(
                f"f must give one number per value, as an elementwise function does, but it maps "
                f"shape {x.shape} to {y.shape}; for a different f in each batch member, use vmap"
            )
        dtype = jnp.promote_types(x.dtype, jnp.complex64) if jnp.iscomplexobj(y) else x.dtype
        return jnp.broadcast_to(y.astype(dtype), x.shape)

    values = jax.ShapeDtypeStruct(errors.shape[-1:], errors.dtype)
    return None if f is None else trace(heights, values, varying_axes(errors))[0]


def _curve(f: Program, core: Array, errors: Array) -> Curve:
    return Curve.of(jax.tree_util.Partial(_only_output, f), core, errors)


def _only_output(f: Program, x: Array) -> Array:
    return f([x])[0]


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
    _errors: Array

    _fields = ("eigenvalues", "eigenvectors")

    @property
    def errors(self) -> Array:
        """`(..., k)`, how far each value may be off, by its residual and the entries' rounding."""
        return self._errors

    @classmethod
    def of(
        cls, subspace: Subspace, info: Info, operator: Operator, reference: Array | None
    ) -> "EighResult":
        values, (vectors,) = subspace.pairs(reference)
        core, errors = subspace.unscaled()[0], subspace.bounds()
        return cls(values, operator.unflatten(vectors, 1), info, subspace.bases[0], core, errors)

    def reconstruct(self, f: Callable[[Array], Array] | None = None) -> Array:
        """V f(Λ) Vᴴ, of shape `(..., n, n)`, with two exact derivatives even where values tie.

        `f` is any JAX function of one member's k values, elementwise or not, and gradients reach
        what it closes over. A value that is within its own error of zero reaches it as zero.

        >>> jd.eigh(jnp.eye(2) / 4).reconstruct(jax.lax.rsqrt).round().tolist()
        [[2.0, 0.0], [0.0, 2.0]]
        """
        return _hermitian_product(self._basis, self._core, self._errors, _traced(f, self._errors))


@dispatched
def _hermitian_product(basis: Array, core: Array, errors: Array, f: Program | None) -> Array:
    def member(basis: Array, core: Array, errors: Array) -> Array:
        middle = core if f is None else hermitian_function(_curve(f, core, errors), core)
        basis = basis.astype(middle.dtype)
        return matmul(scaled(basis, middle), adjoint(basis))

    return over_batch(member, core.shape[:-2])(basis, core, errors)


@pytree
class EigResult(_Unpacks):
    """Eigenpairs of any matrix, with the wanted end first. Unpacks as `eigenvalues, eigenvectors`.

    Attributes:
        eigenvalues: `(..., k)`, complex.
        eigenvectors: `(..., n, k)`, complex and of length 1. For an operator on pytrees, that
            pytree with a last axis of k.
        conditions: `(..., k)`, how many times as far as the matrix each value may move.
        errors: `(..., k)`, how far each value may be off.
        basis: `(..., n, k)`, orthonormal columns Q that span the invariant subspace.
        core: `(..., k, k)`, the T in A Q = Q T. What does not depend on the choice of Q has exact
            derivatives, also where values tie or are defective.
        info: an `Info`.

    >>> result = jd.eig(jnp.array([[2.0, 30.0], [0.0, -1.0]]), 1)
    >>> result.eigenvalues.real.tolist(), result.conditions.round().tolist()
    ([2.0], [10.0])
    """

    eigenvalues: Array
    eigenvectors: Any
    conditions: Array
    errors: Array
    basis: Array
    core: Array
    info: Info

    _fields = ("eigenvalues", "eigenvectors")


@pytree
class SVDResult(_Unpacks):
    """Singular triplets, with the wanted end first. Unpacks as `U, S, Vh`.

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
    _spill: Array | None
    _errors: Array

    _fields = ("U", "S", "Vh")

    @property
    def errors(self) -> Array:
        """`(..., k)`, how far each value may be off, by its residual and the entries' rounding."""
        return self._errors

    @classmethod
    def of(
        cls, subspace: Subspace, info: Info, operator: Operator, reference: Array | None
    ) -> "SVDResult":
        values, (v, u) = subspace.pairs(reference)
        v_rows = jax.tree.map(lambda x: xp.moveaxis(x, -1, 0).conj(), operator.unflatten(v, 1))
        (right, left), (core, spill, _) = subspace.bases, subspace.unscaled()
        errors = subspace.bounds()
        return cls(operator.unflatten(u, 0), values, v_rows, info, left, core, right, spill, errors)

    def reconstruct(self, f: Callable[[Array], Array] | None = None) -> Array:
        """U f(S) Vh, of shape `(..., m, n)`, with two exact derivatives even where values tie.

        `f` is any JAX function of one member's k values, elementwise or not, and gradients reach
        what it closes over. A value that is within its own error of zero reaches it as zero.

        >>> polar = jd.svd(jnp.array([[2.0, 1.0], [-1.0, 2.0]])).reconstruct(jnp.ones_like)
        >>> bool(jnp.allclose(polar.T @ polar, jnp.eye(2), atol=1e-6))
        True
        """
        factors = self._left, self._core, self._right, self._spill, self._errors
        return _singular_product(factors, _traced(f, self._errors))


@pytree
class SVDWithin(SVDResult):
    """An `SVDResult` from `svd(a, error=...)`. Its triplets from `rank` on are zero.

    Attributes:
        rank: `(...)`, how many triplets are kept.
        error: `(...)`, ‖A − Aᵣ‖ / ‖A‖ in the Frobenius norm. It is above what was asked only if a
            cap `k` is too small, or by rounding.

    >>> result = jd.svd(jnp.diag(jnp.array([4.0, 3.0, 0.0])), 3, error=0.7)
    >>> result.S.tolist(), int(result.rank), round(float(result.error), 3)
    ([4.0, 0.0, 0.0], 1, 0.6)
    """

    rank: Array
    error: Array

    @classmethod
    def cut(cls, whole: SVDResult, rank: Array, error: Array) -> "SVDWithin":
        """For one member. The subspace stays whole, since the derivative needs what is cut."""
        kept = xp.arange(len(whole.S)) < rank
        u, s = jax.tree.map(lambda x: xp.where(kept, x, 0), (whole.U, whole.S))
        vh = jax.tree.map(lambda x: xp.where(kept, x.T, 0).T, whole.Vh)
        return cls(**(vars(whole) | {"U": u, "S": s, "Vh": vh}), rank=rank, error=error)

    def reconstruct(self, f: Callable[[Array], Array] | None = None) -> Array:
        factors = self._left, self._core, self._right, self._spill, self._errors
        return _singular_product(factors, _traced(f, self._errors), self.rank)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, rank={brief(self.rank)}, error={brief(self.error)})"


@dispatched
def trimmed(result: SVDWithin, *, k: int) -> SVDWithin:
    """The first k triplets, without the derivative."""
    columns = {name: getattr(result, name) for name in ("U", "S", "_left", "_right", "_errors")}
    return dataclasses.replace(
        result,
        **jax.tree.map(lambda x: x[..., :k], columns),
        Vh=jax.tree.map(lambda x: get_rows(x, 0, k, result.rank.ndim), result.Vh),
        info=dataclasses.replace(result.info, residuals=result.info.residuals[..., :k]),
        _core=result._core[..., :k, :k],
        _spill=None,
    )


def _below(f: Program | None, rank: Array, x: Array) -> Array:
    kept = xp.arange(len(x)) < rank
    return xp.where(kept, x if f is None else f([xp.where(kept, x, 0)])[0], 0)


@dispatched
def _singular_product(
    factors: tuple[Any, ...], f: Program | None, rank: Array | None = None
) -> Array:
    def member(
        left: Array,
        core: Array,
        right: Array,
        spill: Array | None,
        errors: Array,
        rank: Array | None,
    ) -> Array:
        curve = None
        if rank is not None and errors.size:
            curve = Curve.of(jax.tree_util.Partial(_below, f, rank), core, errors)
        elif f is not None and errors.size:
            curve = _curve(f, core, errors)
        return two_sided_product(curve, (right, left), core, spill)

    return over_batch(member, factors[1].shape[:-2])(*factors, rank)  # type: ignore[call-arg]
