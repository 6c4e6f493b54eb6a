import atexit
import gc
import os
from pathlib import Path

import pytest

# Idle threads of OpenMP and OpenBLAS spin, which makes a product twenty times slower when other processes have the
# cores. Each library reads its variable as it loads, so nothing above may import numpy or a framework.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

CLUSTER_TESTS = Path(__file__).with_name("cluster")


def pytest_addoption(parser):
    parser.addoption("--backend", choices=["torch", "paddle"], default="torch", help="the tensor framework under test")


def pytest_configure(config):
    from batonserve.kernels.backend import backend_class

    backend = os.environ["BATON_TEST_BACKEND"] = config.getoption("--backend")
    if not backend_class(backend).gpu_count():
        os.environ["TRITON_INTERPRET"] = "1"
        import triton_interpreter  # only now, since Triton reads that variable as it is imported

        triton_interpreter.speed_up()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' objects never become garbage, and a full collection takes most of a second to walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton's bindings report a leak


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    # The shared clusters run until the session ends, and even idle they take a fifth of a core each.
    shared = ["featured", "two_of_each"]
    turns = {item.path: turn for turn, name in enumerate(shared) for item in items if name in item.fixturenames}
    items.sort(key=lambda item: turns.get(item.path, -1))
    for item in items:
        # Clusters are shared, and a cluster or an engine takes most of a GPU, so one process runs all of those.
        alone = item.path.is_relative_to(CLUSTER_TESTS) or item.get_closest_marker("gpu")
        item.add_marker(pytest.mark.xdist_group("clusters" if alone else item.path.stem))
        if item.get_closest_marker("gpu") and os.environ.get("TRITON_INTERPRET") == "1":
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from tiny import Checkpoints

    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))
