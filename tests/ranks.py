"""What each rank does in tests/test_mpi.py: python -m tests.ranks JOB ENGINE FOLDER"""

import json
import os
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

from common.data.pipeline.pillow_decoder import PillowDecoder
from common.distributed.affinity import bind
from common.distributed.joining import join
from common.training.evaluation import Evaluator
from tests.support import SHALLOW, WIDE, load, make_engine, random_batch


def sgd_engine(path, cluster=None):
    """`path` is an engine's name, or torch-fused."""
    name, _, fused = path.partition("-")
    network = WIDE if fused else SHALLOW
    update = {"optimizer": "sgd", "mom": 0, "wd": 0}
    return make_engine(name, network, cluster=cluster, fused=bool(fused), **update), network


def gradients(name, folder, cluster):
    def save(stage):
        np.savez(folder / f"{stage}{cluster.rank}.npz", **engine.state())

    engine, _ = sgd_engine(name, cluster)
    for step in range(4):
        engine.train_step(*random_batch(2 * step + cluster.rank), lr=0.1 if step else 1)
        if step == 0:
            save("first")
    save("last")
    engine.average_bn_stats()
    save("averaged")


def sync_batch_norm(name, folder, cluster):
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    bind(cluster, None)
    engine = make_engine(name, cluster=cluster, optimizer="sgd", mom=0, wd=0, bn_group=2)
    engine.train_step(*random_batch(cluster.rank), lr=1)
    cpus = list(os.sched_getaffinity(0))
    np.savez(folder / f"shared{cluster.rank}.npz", cpus=cpus, **engine.state())


def fused_group(name, folder, cluster):
    import pytest
    import torch

    from common.engines.torch.allreduce import join_process_group
    from common.engines.torch.gpu_kernels.trunk import GpuTrunk
    from tests import interpreter

    interpreter.use_few_programs(pytest.MonkeyPatch())
    join_process_group(cluster, torch.device("cpu"))
    network, group = interpreter.NETWORK, torch.distributed.group.WORLD
    state, batch = interpreter.scrambled_state(network), interpreter.group_batch(cluster.rank)
    found = interpreter.through_trunk(GpuTrunk, network, state, torch.float32, *batch, group)
    np.savez(folder / f"group{cluster.rank}.npz", **found)


def overflow(name, folder, cluster):
    """Only rank 1's gradient overflows."""
    engine = make_engine(name, cluster=cluster, dtype="float16")
    images, labels = random_batch(cluster.rank)
    engine.load_state({"loss_scale": np.float32([2**24])})
    engine.train_step(images, labels if cluster.rank else np.full_like(labels, -1), lr=1)
    skipped = engine.take_totals().skipped_steps
    np.savez(folder / f"overflow{cluster.rank}.npz", skipped=skipped, **engine.state())


def evaluate(name, folder, cluster):
    engine, scores = make_engine(name, batch=6), {}
    engine.load_state(dict(np.load(folder / "state.npz")))
    for path in sorted(folder.glob("*.rec")):
        with closing(
            Evaluator.streaming(load(path), PillowDecoder(32, 1), 6, 2, cluster)
        ) as evaluator:
            found = [evaluator.score(engine, SHALLOW.classes) for _ in range(2)]
            scores[path.stem] = [(s.top1_correct, s.top5_correct, s.samples) for s in found]
    (folder / f"scores{cluster.rank}.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    jobs, name, folder = sys.argv[1:]
    cluster = join(60)
    for job in jobs.split(","):
        globals()[job](name, Path(folder), cluster)
