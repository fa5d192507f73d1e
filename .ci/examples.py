"""Run the examples in the README, the manual and the docstrings."""

import doctest
import importlib
import pkgutil
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np

import jaxdecomp as jd

matplotlib.use("agg")
ROOT = Path(__file__).parent.parent
ASSUMED = {"jax": jax, "jnp": jnp, "np": np, "jd": jd}

for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
    names = {} if page.name == "README.md" else dict(ASSUMED)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for block in blocks:
        exec(compile(block, page.name, "exec"), names)
    print(f"{page.name}: {len(blocks)} examples ran", flush=True)

modules = ["jaxdecomp", *(m.name for m in pkgutil.walk_packages(jd.__path__, "jaxdecomp."))]
results = [doctest.testmod(importlib.import_module(name), globs=dict(ASSUMED)) for name in modules]
failed, attempted = map(sum, zip(*results, strict=True))
undocumented = [name for name in jd.__all__ if ">>>" not in getattr(jd, name).__doc__]
print(f"docstrings: {failed} of {attempted} examples failed; names without one: {undocumented}")
sys.exit(bool(failed or undocumented))
