"""A cache that is damaged, full or unwritable must neither stop nor mislead a run."""

import os
import resource
import shutil
import signal

import pytest

from common.engines import caches
from common.engines.torch.inductor_cache import remove_emptied_entries
from tests.support import ROOT, launch, write

KERNEL = """
from numba import prange
from common.engines.torch.cpu_kernels.simd import empty, kernel
from common.engines.torch.cpu_kernels.toy_helper import answer

@kernel
def fill(out):
    for index in prange(1):
        out[index] = answer()

out = empty(1)
fill(out)
print(int(out[0]), "cached" if fill.stats.cache_hits else "compiled")
"""
HELPER = "from .simd import helper\n@helper\ndef answer():\n    return {}\n"

TRITON_KERNEL = """
import torch, triton
from benchmarks.kernel_resources import CompilingDriver
from common.engines.torch.gpu_kernels import batch_norm, cache

triton.runtime.driver.set_active(CompilingDriver(90))
cache.guard_cache()
x = torch.zeros(1)
print(len(batch_norm._activate.warmup(x, x, x, 1, 64, 64, grid=(1,)).asm["cubin"]))
"""


@pytest.fixture
def run_kernel(tmp_path):
    """In a copy of the package, where a kernel calls into another file, which can be updated."""
    ignored = shutil.ignore_patterns("sample", "__pycache__")
    kernels = (
        shutil.copytree(ROOT / "common", tmp_path / "common", ignore=ignored)
        / "engines/torch/cpu_kernels"
    )
    write(kernels / "toy.py", KERNEL)

    def run(answer, cache=tmp_path / "cache", **options):
        write(kernels / "toy_helper.py", HELPER.format(answer))
        env = os.environ | {"XDG_CACHE_HOME": str(cache), "PYTHONDONTWRITEBYTECODE": "1"}
        done = launch(
            "-m", "common.engines.torch.cpu_kernels.toy", cwd=tmp_path, env=env, **options
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_an_emptied_file_is_compiled_again(run_kernel, tmp_path, pattern):
    assert run_kernel(1) == "1 compiled"
    (file,) = (tmp_path / "cache").rglob(pattern)
    file.write_bytes(b"")
    assert [run_kernel(1), run_kernel(1)] == ["1 compiled", "1 cached"]


@pytest.mark.slow
def test_an_unwritable_cache_never_serves_stale_kernels(run_kernel, tmp_path):
    unwritable = write(tmp_path / "a file", "") / "cache"
    assert [run_kernel(n, unwritable) for n in (1, 2)] == ["1 compiled", "2 compiled"]


@pytest.mark.slow
def test_a_disk_that_fills_up_stops_nothing(run_kernel):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    assert run_kernel(1, preexec_fn=limit_files) == "1 compiled"
    assert run_kernel(1) == "1 compiled"


@pytest.mark.slow
def test_tritons_cache_may_be_damaged_or_unwritable(tmp_path):
    def cubin_bytes(folder):
        env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
        done = launch("-c", TRITON_KERNEL, env=env)
        assert done.returncode == 0, done.stderr
        return int(done.stdout)

    expected = cubin_bytes(tmp_path)
    for pattern in ("*.cubin", "*.json"):
        for file in tmp_path.rglob(pattern):
            file.write_bytes(b"")
        assert cubin_bytes(tmp_path) == expected > 0
    assert cubin_bytes(write(tmp_path / "a file", "") / "cache") == expected


def test_emptied_entries_of_torch_compile_go_and_files_in_use_stay(tmp_path):
    kept = {"ab/good.py": "code", "locks/a.lock": "", "ab/.1.tmp": "", "triton/0/b/k.cubin": "x"}
    damaged = {"ab/bad.py": "", "triton/0/a/k.cubin": "", "triton/0/a/k.json": "{}"}
    for name, content in (kept | damaged).items():
        write(tmp_path / name, content)
    remove_emptied_entries(tmp_path)
    assert {str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*") if p.is_file()} == set(kept)


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b"{}", b'{"value": '])
def test_a_damaged_entry_is_forgotten(content):
    caches.remember("things", ["key"], [1.5])
    assert caches.recall("things", ["key"]) == [1.5]
    caches.entry_path("things", ["key"]).write_bytes(content)
    assert caches.recall("things", ["key"]) is None
