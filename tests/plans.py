"""Plans by value, so that a small matrix takes each route that a large one would."""

from jaxdecomp._solvers.plan import Plan

LANCZOS_ALONE, GRAM_ALONE = Plan("lanczos"), Plan("gram")
LANCZOS_OR_DENSE = Plan("lanczos", "dense", double=True)
FORMED_OR_DENSE = Plan("lanczos", "dense", formed=True, double=True)
GRAM_OR_DENSE = Plan("gram", "dense", double=True)
DAVIDSON, DAVIDSON_IN_DOUBLE = Plan("davidson"), Plan("davidson", double=True)
