"""What `method="auto"` picks. Other tests name their solvers."""

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxdecomp as jd
from jaxdecomp._jax.platform import pretending
from jaxdecomp._operators.convert import as_operator
from jaxdecomp._operators.dense import Dense
from jaxdecomp._problems.base import Target
from jaxdecomp._problems.hermitian import Hermitian
from jaxdecomp._problems.singular import Singular
from jaxdecomp._solvers.base import Fallback
from jaxdecomp._solvers.choose import choose
from jaxdecomp._solvers.direct import Direct
from jaxdecomp._solvers.gram import ViaGram


def array(*shape, sharded=False):
    return Dense(jax.ShapeDtypeStruct(shape, np.float32), spread=sharded)


def sparse(*shape):
    return as_operator(scipy.sparse.eye_array(*shape, dtype=np.float32))


def function(n):
    return jd.operator(lambda v: v, n)


def outline(solver):
    if isinstance(solver, Fallback):
        return f"{outline(solver.first)} > {outline(solver.second)}"
    if isinstance(solver, ViaGram):
        return f"{'Gram' if solver.formed else 'Normal'}({outline(solver.inner)})"
    if isinstance(solver, Direct):
        return "Range" if solver.by_range else "Direct"
    return f"{type(getattr(solver, 'growth', solver)).__name__} {solver.block}"


CASES = [
    (Hermitian, array(64, 64), Target(4), None, "Direct"),
    (Hermitian, array(768, 768), Target(1), None, "Lanczos 4 > Direct"),
    (Hermitian, array(768, 768), Target(8), None, "Lanczos 4 > Direct"),
    (Hermitian, array(768, 768), Target(8), "offered", "Lanczos 4 > Direct"),
    (Hermitian, array(768, 768), Target(8), "relied on", "Residuals 8 > Direct"),
    (Hermitian, array(768, 768), Target(256), None, "Direct"),
    (Hermitian, array(4096, 4096), Target(16), None, "Lanczos 8 > Residuals 8 > Direct"),
    (
        Hermitian,
        array(2**14, 2**14, sharded=True),
        Target(8),
        None,
        "Lanczos 4 > Residuals 8 > Preconditioned 12",
    ),
    (Hermitian, sparse(500, 500), Target(4, "smallest"), None, "Chebyshev 8 > Direct"),
    (
        Hermitian,
        sparse(50_000, 50_000),
        Target(10, "smallest"),
        None,
        "Chebyshev 16 > Preconditioned 16",
    ),
    (
        Hermitian,
        function(50_000),
        Target(1, "smallest"),
        None,
        "Lanczos 1 > Chebyshev 8 > Preconditioned 8",
    ),
    (Hermitian, function(50_000), Target(6), None, "Lanczos 2 > Residuals 4 > Preconditioned 12"),
    (Singular, array(1000, 3, 3), Target(3), None, "Direct"),
    (Singular, array(256, 256), Target(256), None, "Direct"),
    (Singular, array(4096, 256), Target(256), None, "Gram(Direct) > Direct"),
    (Singular, array(256, 256, 128), Target(8), None, "Gram(Chebyshev 16) > Lanczos 8 > Direct"),
    (Singular, array(768, 3072), Target(8), None, "Normal(Lanczos 4) > Lanczos 8 > Direct"),
    (Singular, array(768, 3072), Target(64), None, "Normal(Lanczos 8) > Lanczos 64 > Direct"),
    (
        Singular,
        array(50_000, 768),
        Target(50),
        None,
        "Gram(Lanczos 8) > Lanczos 50 > Residuals 16 > Range",
    ),
    (
        Singular,
        sparse(60_000, 20_000),
        Target(32),
        None,
        "Normal(Lanczos 8) > Lanczos 32 > Residuals 8",
    ),
]


@pytest.mark.parametrize(("kind", "operator", "target", "start", "expected"), CASES)
def test_choice(kind, operator, target, start, expected):
    with pretending("cpu"):
        assert outline(choose(kind, operator, target, start=start).expected) == expected


ON_ACCELERATORS = [
    (Hermitian, array(256, 256), 8, "Direct"),
    (Hermitian, array(4096, 4096), 16, "Unbroken 32 > Residuals 16 > Direct"),
    (Hermitian, function(50_000), 1, "Unbroken 1 > Residuals 4 > Preconditioned 8"),
    (Hermitian, sparse(50_000, 50_000), 10, "Chebyshev 32 > Preconditioned 16"),
    (Singular, array(768, 3072), 16, "Gram(Unbroken 32) > Direct"),
    (Singular, array(1024, 128, 128), 8, "Gram(Direct) > Lanczos 8 > Direct"),
]


@pytest.mark.parametrize(("kind", "operator", "k", "expected"), ON_ACCELERATORS)
def test_choice_on_an_accelerator(kind, operator, k, expected):
    with pretending("gpu"):
        assert outline(choose(kind, operator, Target(k)).expected) == expected
