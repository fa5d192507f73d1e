import os
from importlib.metadata import version

# Compiling is nearly all of the suite's time, and these flags cut it about fivefold. The examples
# and the notebooks run without them.
FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
if version("jaxlib").startswith("0.10."):
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*FLAGS, os.environ.get("XLA_FLAGS", "")])
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle ones spin against the other worker
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from jaxdecomp._jax.platform import pretending  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--plans", choices=["gpu"], help="take that platform's plans on this device")


@pytest.fixture(autouse=True, scope="session")
def _plans(request):
    os.environ["TEST_PLANS"] = request.config.getoption("plans") or ""  # for other processes
    with pretending(request.config.getoption("plans")):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["float32", "complex128"])
def dtype(request):
    """Single precision runs with x64 off, as JAX ships."""
    dtype = np.dtype(request.param)
    with jax.enable_x64(np.finfo(dtype).bits == 64):
        yield dtype


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()
