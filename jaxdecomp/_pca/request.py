"""What a call of `pca` asks for, and the search for a number of components."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdecomp._api.options import check_k
from jaxdecomp._jax.dispatch import dispatched
from jaxdecomp._jax.transforms import beside, is_traced
from jaxdecomp._operators.base import Operator
from jaxdecomp._pca.axes import Recipe
from jaxdecomp._pca.names import Names
from jaxdecomp._pca.result import PCAResult, first_components
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.records import Settings, Target
from jaxdecomp._problems.singular import Singular
from jaxdecomp._rank import fewest, host_maximum, least_rank
from jaxdecomp._solvers.plan import Plan, choose


class Request(NamedTuple):
    """Its arguments, less the data."""

    k: Any
    is_share: bool
    rows: Any  # of `init`
    names: Names
    recipe: Recipe
    options: dict[str, Any]  # of `choose`
    settings_for: partial[Settings]
    strict: bool | Array

    def most(self, operator: Operator) -> int:
        return check_k(None if self.is_share else self.k, operator.shape)

    def plan(self, operator: Operator, is_moments: bool, count: int) -> Plan:
        kind = Hermitian if is_moments else Singular
        return choose(kind, operator, Target(count), centred=not is_moments, **self.options)


def fit_share(
    source: Any,
    share: float,
    most: int,
    plan_for: Callable[[int], Plan],
    fit: Callable[[int], PCAResult],
    estimate: Callable[[Array], Array] | None,
) -> PCAResult:
    """The fewest components that explain more than `share` of the variance, in every member."""
    if not 0 < share < 1:
        raise ValueError(f"a float k is a share of the variance, between 0 and 1; got {share}")
    if is_traced(source):
        raise TypeError(
            "a float k makes the result's shape depend on the data, which jit, vmap and grad "
            "do not allow; find the number of components outside them, and pass that integer"
        )

    def with_count(count: int) -> tuple[PCAResult, int]:
        model = fit(count)
        wanted = beside(model, share, model.scale.dtype)
        return model, host_maximum(_count_above(model.explained_variance_ratio, wanted, most=most))

    error = beside(source, (1 - share) ** 0.5, np.float32)
    return first_components(
        *fewest(most, plan_for, with_count, estimate and partial(estimate, error))
    )


@dispatched
def _count_above(ratios: Array, share: Array, *, most: int) -> Array:
    return least_rank(ratios, share, most)
