"""Checks and defaults for the options that the public calls share."""

import numbers
from collections.abc import Sequence
from typing import Any, get_args

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxdecomp._backend import constant, xp
from jaxdecomp._failure import brief
from jaxdecomp._jax.transforms import is_traced, place_of
from jaxdecomp._linalg.scaling import power_of_two, reciprocal
from jaxdecomp._operators.base import Operator
from jaxdecomp._operators.convert import as_operator
from jaxdecomp._operators.function import operator as function_operator
from jaxdecomp._operators.outline import Outline
from jaxdecomp._problems.records import Settings, Target, Which
from jaxdecomp._rounding import default_tol
from jaxdecomp._solvers.plan import Plan

DEFAULT_MAX_ITER = 1000


def make_settings(
    operator: Operator,
    tol: ArrayLike | None = None,
    max_iter: ArrayLike | None = None,
    key: Array | None = None,
    dtype: DTypeLike | None = None,
) -> Settings:
    check_share("tol", tol)
    if max_iter is not None and not _is_scalar(max_iter, xp.integer, lambda x: x >= 1):
        raise ValueError(f"max_iter must be a positive integer or None, but got {max_iter!r}")
    if isinstance(max_iter, int):
        max_iter = min(max_iter, 2**31 - 1)
    real, place = np.finfo(dtype or operator.dtype).dtype, place_of(operator)
    return Settings(
        place(default_tol(real) if tol is None else tol, real),
        place(DEFAULT_MAX_ITER if max_iter is None else max_iter, np.int32),
        place(_key_words(key), np.uint32),
    )


def check_share(name: str, value: Any) -> None:
    if value is not None and not _is_scalar(value, xp.floating, lambda x: 0 <= x < 1):
        raise ValueError(f"{name} must be a number from 0 to below 1, or None, but got {value!r}")


def _is_scalar(value: Any, kind: type, in_range: Any) -> bool:
    if type(value) is int:
        return in_range(value)
    if not isinstance(value, numbers.Real | np.ndarray | Array) or np.ndim(value) != 0:  # type: ignore[arg-type]
        return False
    dtype = value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype
    right_kind = xp.issubdtype(dtype, kind) or xp.issubdtype(dtype, xp.integer)
    return right_kind and (is_traced(value) or bool(in_range(jax.device_get(value))))


def checked_sigma(sigma: Any, operator: Operator, dtype: DTypeLike, is_real: bool) -> Array:
    """The shift as a scalar in the precision of `dtype`."""
    value = sigma if isinstance(sigma, Array) else np.asarray(sigma)
    kinds = (xp.integer, xp.floating if is_real else xp.inexact)
    if value.ndim or not any(xp.issubdtype(value.dtype, kind) for kind in kinds):
        raise ValueError(
            f"sigma must be one {'real ' * is_real}number, but got {brief(value)}; "
            "for several shifts, use jax.vmap"
        )
    real = np.finfo(dtype).dtype
    if not isinstance(value, Array) and not abs(value) <= np.finfo(real).max:
        raise ValueError(f"sigma must be finite in {real}, but got {sigma}")
    wanted = np.promote_types(real, np.complex64) if value.dtype.kind == "c" else real
    return place_of(operator)(value, wanted)


def target_for(k: Any, which: Any, sigma: Any, shape: tuple[int, ...], default: Which) -> Target:
    if sigma is not None and which is not None:
        raise ValueError("sigma asks for the values nearest to it, so which cannot go with it")
    which = default if which is None else which
    check_choice("which", which, get_args(Which))
    return Target(check_k(k, shape), which if sigma is None else "nearest")


def advice_for(sigma: Array | None, mass: Operator | None) -> str:
    """What else may be to blame if A v = λ B v does not converge."""
    if mass is None:
        return ""
    if sigma is None:
        return ". If b is singular, give sigma"
    return ". If b is singular, there may be fewer than k finite values"


def with_structure(operator: Operator, mass: Operator | None) -> Operator:
    """The one that says what a vector looks like."""
    return mass if mass and mass.storage == "function" != operator.storage else operator


def as_inverse(given: Any, name: str, model: Operator, dtype: np.dtype) -> Operator | None:
    """A matrix, an operator, or a function of one of the `model`'s vectors."""
    if given is None:
        return None
    if callable(given):
        column = jax.ShapeDtypeStruct((model.shape[1], 1), dtype)
        like = jax.eval_shape(
            lambda x: jax.tree.map(lambda x: x[..., 0], model.unflatten(x, 1)), column
        )
        try:
            given = function_operator(given, like)
        except TypeError as error:
            raise TypeError(f"the {name} must be JAX code, which can be traced") from error
    inverse = as_operator(given)
    if inverse.dtype.kind == "c" != dtype.kind:
        raise TypeError(f"the {name} is complex, so the matrix must have a complex dtype too")
    return inverse


def _key_words(key: Array | None) -> Any:
    """The raw words of a PRNG key. `None` stands for `jax.random.key(0)`."""
    if key is None:
        return 0, 0
    is_array = isinstance(key, Array | np.ndarray)
    if is_array and xp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if not is_array or key.dtype != np.uint32 or key.ndim != 1:
        raise TypeError("key must be None or a single JAX PRNG key, such as jax.random.key(0)")
    return key


def is_warm(init: Any, max_iter: ArrayLike | None, strict: bool | Array) -> bool:
    """Whether `init` is the start, and does not only set the signs.

    Proving that no value has overtaken it costs as much as a quick solve from nothing. So it is
    used only where the caller limits the work.
    """
    capped = max_iter is not None and (is_traced(max_iter) or int(max_iter) < DEFAULT_MAX_ITER)  # type: ignore[arg-type]
    return init is not None and (capped or strict is not True)


def check_count(name: str, value: Any, lowest: int, highest: int | None = None) -> int:
    """`value` as a Python integer in the given range."""
    if is_traced(value):
        raise TypeError(f"{name} sets a shape, so it must be static: use static_argnames in jit")
    if not _is_scalar(value, xp.integer, lambda _: True):
        raise TypeError(f"{name} must be an integer, but got {value!r}")
    if value < lowest or (highest is not None and value > highest):
        bounds = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be {bounds}, but got {value}")
    return int(value)


def square_operator(a: Any) -> Operator:
    operator = as_operator(a)
    if operator.shape[0] != operator.shape[1] or operator.shape[0] == 0:
        raise ValueError(f"expected a square matrix, but got shape {operator.shape}")
    return operator


def check_k(k: Any, shape: tuple[int, ...]) -> int:
    if min(shape) == 0:
        raise ValueError(f"the matrix is empty: its shape is {shape}")
    return min(shape) if k is None else check_count("k", k, 1, min(shape))


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_method(method: Any, hermitian: bool = False) -> None:
    names = ("auto", *(() if hermitian else ("randomized",)), "lanczos", "dense")
    if not isinstance(method, Plan):
        check_choice("method", method, names)


def start_from_columns(
    operator: Operator, columns: Any, k: int, outline: Outline | None = None
) -> Array | None:
    """Vectors to start from, given the `eigenvectors` of `init`, or a single vector."""
    if columns is None:
        return None
    length = operator.shape[1]
    if sum(map(np.size, jax.tree.leaves(columns))) == length:
        columns = jax.tree.map(lambda x: xp.reshape(x, (-1, 1)), columns)
    vectors = operator.flatten(columns, 1)
    outline = outline or Outline.of(operator)
    return _unit_columns(vectors, outline.batch_shape, length, k, outline.dtype)


def start_from_rows(operator: Operator, rows: Any, k: int) -> Array | None:
    """The same, given the `Vh` or `components` of `init`."""
    if rows is None:
        return None
    if sum(map(np.size, jax.tree.leaves(rows))) != operator.shape[1]:
        axis = (
            -2
            if isinstance(rows, Array | np.ndarray) and rows.shape[-1:] == operator.shape[1:]
            else 0
        )
        rows = jax.tree.map(lambda x: xp.moveaxis(xp.atleast_2d(x), axis, -1), rows)
    return start_from_columns(operator, jax.tree.map(xp.conj, rows), k)


def _unit_columns(
    vectors: Array, batch_shape: tuple[int, ...], length: int, k: int, dtype: DTypeLike
) -> Array:
    """The vectors of `init` as k unit columns for each member, with zeros for unusable ones."""
    if (
        vectors.ndim < 2
        or vectors.shape[-2] != length
        or vectors.shape[:-2] not in ((), batch_shape)
    ):
        raise ValueError(
            f"init must hold vectors of length {length} for batch shape {batch_shape}, as a result "
            "of the same call on a matrix of this shape does"
        )
    vectors = constant(vectors[..., :k])
    if not xp.issubdtype(dtype, xp.complexfloating):
        vectors = vectors.real
    vectors = vectors.astype(dtype)
    vectors = xp.where(xp.all(xp.isfinite(vectors), axis=-2, keepdims=True), vectors, 0)
    vectors = vectors / power_of_two(xp.max(xp.abs(vectors), axis=-2, keepdims=True)).astype(dtype)
    vectors *= reciprocal(xp.linalg.norm(vectors, axis=-2, keepdims=True)).astype(dtype)
    padding = [(0, 0)] * (vectors.ndim - 1) + [(0, k - vectors.shape[-1])]
    return xp.broadcast_to(xp.pad(vectors, padding), (*batch_shape, length, k))
