"""Real ranks under mpirun."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from common.distributed.hardware import core_of
from common.training.evaluation import places_of
from tests.ranks import sgd_engine
from tests.support import (
    SHALLOW,
    encode,
    launch,
    make_engine,
    random_batch,
    relative_error,
    rn50,
    write_with_mxnet,
)


class Ranks(NamedTuple):
    path: str
    folder: Path

    def saved(self, stage):
        return [dict(np.load(self.folder / f"{stage}{rank}.npz")) for rank in (0, 1)]


@pytest.fixture(scope="module", params=["mxnet", "torch", "torch-fused"])
def two_ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = launch("-m", "tests.ranks", "gradients", request.param, folder, ranks=2)
    assert done.returncode == 0, done.stderr
    return Ranks(request.param, folder)


@pytest.mark.mpi
def test_ranks_apply_the_mean_of_their_gradients(two_ranks):
    alone = []
    for rank in (0, 1):
        engine, network = sgd_engine(two_ranks.path)
        engine.train_step(*random_batch(rank), lr=1)
        alone.append(engine.state())
    assert ("fused" in engine.description) == ("fused" in two_ranks.path)

    start, together = network.initial_state(0), two_ranks.saved("first")[0]
    for tensor in network.parameters:
        mean = (alone[0][tensor] + alone[1][tensor]) / 2 - start[tensor]
        assert relative_error(together[tensor] - start[tensor], mean) < 1e-3, tensor


@pytest.mark.mpi
def test_ranks_end_with_identical_weights_and_averaged_statistics(two_ranks):
    last, averaged = two_ranks.saved("last"), two_ranks.saved("averaged")
    np.testing.assert_equal(*averaged)
    for tensor in SHALLOW.parameters:
        assert (last[0][tensor] == last[1][tensor]).all()
    for tensor in SHALLOW.bn_stats:
        assert (last[0][tensor] != last[1][tensor]).any()
        mean = (last[0][tensor] + last[1][tensor]) / 2
        np.testing.assert_allclose(averaged[0][tensor], mean, rtol=1e-6)


@pytest.mark.mpi
def test_overflow_on_one_rank_skips_the_step_on_all(engine_name, tmp_path):
    done = launch("-m", "tests.ranks", "overflow", engine_name, tmp_path, ranks=2)
    assert done.returncode == 0, done.stderr
    for state in Ranks(engine_name, tmp_path).saved("overflow"):
        assert (state["skipped"], state["loss_scale"]) == (1, 2**23)
        for tensor, value in SHALLOW.initial_state(0).items():
            assert (state[tensor] == value).all()


@pytest.mark.mpi
def test_evaluation_counts_are_exact_on_four_ranks(engine_name, tmp_path):
    # Plain colours come through any crop unchanged, so the expected answers need no pipeline.
    colours = np.random.default_rng(0).integers(0, 256, (26, 3), np.uint8)
    engine = make_engine(engine_name, batch=26)
    pixels = np.tile(colours[:, None, None], (1, 32, 32, 1))
    engine.load_state({"fc.bias": -engine.logits(pixels).mean(axis=0)})
    predicted = engine.logits(pixels).argmax(axis=1)
    assert len(set(predicted)) > 2
    np.savez(tmp_path / "state.npz", **engine.state(SHALLOW.tensors))
    labels = np.where(np.arange(26) % 3 == 1, (predicted + 1) % 5, predicted)
    records = [
        (float(label), encode(Image.fromarray(image), "PNG"))
        for label, image in zip(labels, pixels, strict=True)
    ]
    write_with_mxnet(tmp_path / "many.rec", records)
    write_with_mxnet(tmp_path / "few.rec", records[:3])
    done = launch("-m", "tests.ranks", "evaluate", engine_name, tmp_path, ranks=4)
    assert done.returncode == 0, done.stderr
    for rank in range(4):
        scores = json.loads((tmp_path / f"scores{rank}.json").read_text())
        assert scores == {"many": [[17, 26, 26]] * 2, "few": [[2, 3, 3]] * 2}


def test_ties_and_nans_are_not_counted_as_correct():
    logits = np.zeros((4, 8))
    logits[2] = np.nan
    first, fifth, broken, last = places_of(logits, np.array([0, 4, 0, 7]))
    assert (first, fifth, last) == (0, 4, 7) and broken >= 8


@pytest.mark.mpi
def test_a_bn_group_trains_as_one_batch_and_bound_ranks_share_no_core(tmp_path):
    done = launch("-m", "tests.ranks", "sync_batch_norm", "torch", tmp_path, ranks=2)
    assert done.returncode == 0, done.stderr
    alone = make_engine("torch", batch=16, optimizer="sgd", mom=0, wd=0)
    alone.train_step(*map(np.concatenate, zip(random_batch(0), random_batch(1), strict=True)), lr=1)
    ranks = [np.load(tmp_path / f"shared{rank}.npz") for rank in (0, 1)]
    for name, expected in alone.state().items():
        assert np.allclose(ranks[1][name], expected, rtol=1e-3, atol=1e-5), name
    if len({core_of(cpu) for cpu in os.sched_getaffinity(0)}) > 1:
        assert not set(ranks[0]["cpus"]) & set(ranks[1]["cpus"])


@pytest.mark.mpi
@pytest.mark.parametrize("part", ["step", "allreduce"])
def test_bench_gives_a_rate_and_a_trace(engine_name, part, tmp_path):
    flags = ["--engine", engine_name, "--device=cpu", "--dtype=float32", "--fused=false"]
    flags += ["--image-shape=16", "--batch-size=2", "--num-classes=10", "--seconds=0.01"]
    done = rn50("bench", part, *flags, "--json", "--profile", tmp_path / "trace.json", ranks=2)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    seconds = result["seconds"]["median"]
    if part == "step":
        assert result["images_per_second"] == pytest.approx(4 / seconds)
    else:  # 23,528,522 parameters in fp32
        assert result["gigabytes_per_second"] == pytest.approx(0.0941 / seconds, rel=0.002)
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
