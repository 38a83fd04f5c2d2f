import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

import hpc_ops
from hpc_ops.runtime import routing

pytest.register_assert_rewrite("tests.contract")

hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
hypothesis_settings.load_profile("seeded")


def pytest_configure(config):
    # A cache that outlives the run would serve graphs traced from older source.
    cache = tempfile.TemporaryDirectory(prefix="hpc_ops_tests_", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name
    # What the user has tuned must not steer the tests, nor those in processes that they start.
    os.environ["HPC_OPS_TUNING_DIR"] = os.path.join(cache.name, "tuning")
    hpc_ops.settings(tuning_dir=os.environ["HPC_OPS_TUNING_DIR"])
    # The graphs are tiny, and a pool of compilers takes longer to start than they take to compile.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def device(monkeypatch):
    """Where the ops run: the GPU under `strict`, or else the CPU with references for kernels."""
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    monkeypatch.setattr(routing, "ops_take_cpu_tensors", not on_gpu)
    # cuDNN may use TF32 by default, but does so for some shapes only, and it sets the tolerances.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with hpc_ops.settings(strict=on_gpu):
        yield "cuda" if on_gpu else "cpu"
