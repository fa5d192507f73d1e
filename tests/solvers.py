"""Solvers by value, for matrices with a short side of 100 or so and a k of up to 8."""

import dataclasses

from jaxdecomp._solvers.base import Fallback
from jaxdecomp._solvers.chebyshev import Chebyshev
from jaxdecomp._solvers.direct import Direct
from jaxdecomp._solvers.gram import ViaGram
from jaxdecomp._solvers.krylov import Krylov
from jaxdecomp._solvers.lanczos import Lanczos
from jaxdecomp._solvers.preconditioned import Preconditioned

DIRECT, BY_RANGE = Direct(), Direct(by_range=True)
LANCZOS = Krylov(block=4, keep=16, size=48)
FILTERED = Krylov(block=16, keep=16, size=32, growth=Chebyshev(), audited=False)
PRECONDITIONED = Krylov(block=12, keep=12, size=24, growth=Preconditioned(), audited=False)
QUICK, NARROW = Lanczos(4, 16, 48, patience=40), Lanczos(2, 12, 24, patience=80, audited=True)
REFINEMENT = Krylov(block=8, keep=16, size=56, audited=False)
FORMED_GRAM = Fallback(ViaGram(DIRECT), BY_RANGE)
IMPLICIT_GRAM = Fallback(ViaGram(LANCZOS, formed=False, recheck=False), REFINEMENT)
QUICK_OR_DIRECT, NARROW_OR_CAREFUL = Fallback(QUICK, DIRECT), Fallback(NARROW, LANCZOS)
QUICK_GRAM = Fallback(
    ViaGram(dataclasses.replace(QUICK, checked=False), formed=False),
    Fallback(Lanczos(16, 16, 48, patience=20, refines=True), DIRECT),
)
SUBSPACE_GRAM = Fallback(
    ViaGram(Krylov(16, 16, 16, Chebyshev(semidefinite=True), False, 40)), DIRECT
)
