import json
import os
import shutil
import zipfile

import pytest

from tests.support import ROOT, launch


@pytest.mark.slow
def test_the_wheel_runs_a_series_on_its_sample_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    )
    pip = ["-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source]
    built = launch(*pip, cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("rn50-*.whl"))) as wheel:
        wheel.extractall(site)
    assert sorted(path.name.partition("-")[0] for path in site.iterdir()) == ["rn50", "rn50"]
    assert 3e6 < sum(path.stat().st_size for path in (site / "rn50/sample").iterdir()) < 4e6
    shutil.rmtree(source)
    words = ["--config=demo", "--data-train=sample:val", "--num-epochs=1", "--image-shape=16"]
    env = os.environ | {"PYTHONPATH": str(site), "NEXP": "1", "CLEAR_CACHES": "0", "DATESTAMP": "a"}
    done = launch("-m", "rn50", "series", *words, cwd=tmp_path, env=env)
    assert done.returncode == 3, done.stdout + done.stderr  # one short epoch misses the target
    summary = json.loads((tmp_path / "results/a/run_1/summary.json").read_text())
    assert (summary["classes"], summary["eval_samples"]) == (10, 1000)
