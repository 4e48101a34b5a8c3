import os

import numpy as np
import pytest
from hypothesis import settings

from common import fit
from common.cli import main
from common.training.evaluation import Evaluator, Score
from tests.support import SHALLOW, CpuPath, small_run, write_class_folders

os.environ["TRITON_INTERPRET"] = "1"  # read as Triton loads
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("mpi"):
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def private_index_cache(tmp_path_factory):
    # Keep downloaded models where they are, and rebuilt indexes out of the user's home.
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", os.path.join(cache, "huggingface"))
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base  # so that one compiles
    os.environ["XDG_CACHE_HOME"] = str(shared / "cache")


@pytest.fixture(params=["mxnet", "torch"])
def engine_name(request):
    return request.param


@pytest.fixture(params=["mxnet", "torch-plain", "torch-fused"])
def cpu_path(request):
    """An engine, and whether the network is wide enough for its default path: the fused kernels."""
    return CpuPath(request.param.partition("-")[0], wide=request.param == "torch-fused")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Three classes of coloured images: 21 for training and 6 for validation."""
    root = tmp_path_factory.mktemp("tiny")
    write_class_folders(root / "train", 7)
    write_class_folders(root / "val", 2, first_seed=100)
    return root


@pytest.fixture
def in_process(monkeypatch, tiny, tmp_path):
    """Runs the real loop on a shallow network, with the accuracies that a test dictates."""
    monkeypatch.setattr(fit, "Network", lambda classes: type(SHALLOW)(classes, SHALLOW.stages))

    def train(*flags, accuracies=None):
        if accuracies:
            scores = (
                Score(np.array([round(1000 * top1)]), np.array([1000]), 1000) for top1 in accuracies
            )
            monkeypatch.setattr(Evaluator, "score", lambda *_: next(scores))
        words = [*small_run(tiny, tmp_path / "out"), "--engine", "torch", "--threads", 1, *flags]
        return main(list(map(str, words))), tmp_path / "out"

    return train
