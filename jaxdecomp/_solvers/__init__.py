"""How a problem is solved: small values that compose, and the choice among them."""
