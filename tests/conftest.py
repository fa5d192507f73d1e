import gc
import os
import zlib
from importlib.metadata import version

# Compiling is nearly all of the suite's time, and these flags cut it about fivefold. The examples
# and the notebooks run without them.
FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
if version("jaxlib").startswith("0.10."):
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*FLAGS, os.environ.get("XLA_FLAGS", "")])
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle ones spin against the other worker
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
gc.set_threshold(
    100_000
)  # tracing makes so many objects that collecting took an eighth of the time

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from jaxdecomp._jax.platform import pretending  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--plans", choices=["gpu"], help="take that platform's plans on this device")
    parser.addoption("--every", type=int, default=1, help="run about one test in so many")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The sample goes by name, so a new test does not move it. Each file has at least one."""
    every = config.getoption("every")
    hashes = {item: zlib.crc32(item.nodeid.encode()) / 2**32 for item in items}
    least = {item.path: item for item in sorted(items, key=hashes.get, reverse=True)}
    items[:] = [item for item in items if hashes[item] * every < 1 or item is least[item.path]]


@pytest.fixture(autouse=True, scope="session")
def _plans(request):
    os.environ["TEST_PLANS"] = request.config.getoption("plans") or ""  # for other processes
    with pretending(request.config.getoption("plans")):
        yield


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:  # an accelerator's plans never take NumPy
        names = ["jax"] if metafunc.config.getoption("plans") else ["numpy", "jax"]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    """Eager calls take each back end in turn."""
    if request.param == "jax":
        monkeypatch.setattr("jaxdecomp._jax.dispatch.suits_host", lambda _: False)
    return request.param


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
