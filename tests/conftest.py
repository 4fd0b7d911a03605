import atexit
import contextlib
import gc
import itertools
import os
import signal
from dataclasses import replace
from pathlib import Path

import jax
import jaxtyping
import pytest
from hypothesis import settings

import jaxlm
from jaxlm.runtime import tuning

DATA = Path(os.environ.get("JAXLM_DATA", "")).resolve()  # before any test changes folder

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores, so XLA's threads would spin
    os.environ.setdefault("PJRT_NPROC", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # many processes share a GPU
# Child processes must import this same jaxlm from any folder, though it may not be installed.
_PATHS = str(Path(jaxlm.__file__).parents[1]), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "float32")  # a GPU would round to TF32
jax.config.update("jax_disable_most_optimizations", True)  # tiny tests are mostly compilation
gc.set_threshold(100_000)  # JAX's caches keep most objects alive, so frequent passes free little
atexit.register(gc.freeze)  # and freeing them one by one would delay the exit by seconds


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "data" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Share compilations between tests and workers, and keep them out of the user's home.

    `JAXLM_TEST_CACHE` names a folder that several runs of pytest share.
    """
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    folder = os.path.abspath(os.environ.get("JAXLM_TEST_CACHE") or folder)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def without_type_checks():
    """Users have no run-time type checker to refuse the call first."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


_MAPS, _TESTS_RUN = Path("/proc/self/maps"), itertools.count(1)


@pytest.fixture(autouse=True)
def spare_memory_maps():
    """Drop the compiled programs before they exhaust the 65,530 maps that Linux allows a process.

    Every kernel takes a few, and XLA aborts when none is left. Counting them is slow, so only every
    tenth test does it.
    """
    if next(_TESTS_RUN) % 10 == 0 and _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def mesh():
    """Four simulated devices."""
    return jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))


@pytest.fixture
def tune():
    """`tune(name=value)` changes the tuning for the rest of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **new: stack.enter_context(tuning.using(replace(tuning.current(), **new)))


@pytest.fixture
def on_cpu(monkeypatch):
    """For what only a CPU promises, in this process and in those that it starts."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("JAXLM_TUNING", raising=False)
    with contextlib.ExitStack() as stack:
        if jax.default_backend() != "cpu":
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        yield


@pytest.fixture
def brisk_children(monkeypatch):
    """The processes that a test starts compile and collect garbage as cheaply as this one."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "children"), prepend=os.pathsep)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def each_tuning(request):
    """Run a test on the CPU, and again with a GPU's tuning record on the default device."""
    if request.param == "cpu":
        yield request.getfixturevalue("on_cpu")
    else:
        with tuning.using(tuning.H100):
            yield


@pytest.fixture
def interruptible():
    """SIGINT raises `KeyboardInterrupt`, even in a background job, which ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def optimised():
    """XLA's optimiser on, as users have it."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def data(optimised):
    """The real corpora."""
    if "JAXLM_DATA" not in os.environ:
        pytest.skip("set JAXLM_DATA to a folder that holds names/, ptb/, sst/ and shakespeare.txt")
    return DATA
