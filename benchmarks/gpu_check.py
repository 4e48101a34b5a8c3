"""The stages of scripts/gpu_check.sh. `--device cpu` rehearses them without a GPU."""

import argparse
import hashlib
import json
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.step_speed import compare
from common.acceptance import timing
from common.cli import main as rn50
from common.data.pipeline.batches import synthetic_batch
from common.data.pipeline.pillow_decoder import PillowDecoder
from common.distributed.cluster import Cluster
from common.distributed.gpus import visible_gpus
from common.distributed.hardware import cpu_name
from common.distributed.joining import join, launched_size
from common.distributed.versions import versions
from common.engines.protocol import WARM_UP_STEPS
from common.engines.selftest.step_trial import calm_state, relative_error, tinted_noise
from common.errors import RunError
from common.model.resnet import Network, Stage
from common.settings.schema import BenchStepSettings
from common.terminal import Terminal, complain
from common.training.context import RunContext

# Shallow, since the gradient of the whole untrained network is too chaotic to compare, but with
# every kind of block, and wide enough for the fused kernels.
SHALLOW = Network(16, (Stage(64, 2, 1), Stage(128, 1, 2)))
SMALL = {"batch_size": 32, "image_shape": "64"}
# The largest relative error allowed: fp32 convolutions run in TF32 on a GPU.
TOLERANCES = {"float32": 0.05, "float16": 0.02, "bfloat16": 0.05}


def machine(options):
    print(cpu_name(), *visible_gpus(), versions(), options, sep="\n")
    return True


def ranks(options):
    count = len(visible_gpus()) if options.device == "gpu" else 1
    print(count)
    return count > 0 or sys.exit("The CUDA driver shows no GPU; --device cpu rehearses the check")


def device_flags(options):
    return ["--engine", options.engine, "--device", options.device]


def rate(options):
    shapes = ["--batch-size", str(options.batch_size), "--image-shape", options.image_shape]
    return rn50(["bench", "step", *device_flags(options), *shapes, "--seconds=5"]) == 0


def make_context(options, cluster, **overrides):
    chosen = {
        "engine": options.engine,
        "device": options.device,
        "batch_size": options.batch_size,
        "global_batch_size": None,
        "image_shape": options.image_shape,
    }
    return RunContext.check(BenchStepSettings(**chosen | overrides), cluster, [])


def start(context, network):
    return context.start_engine(network, calm_state(network), context.settings)


def small_batch():
    return tinted_noise(np.arange(32), 64)


def one_step(engine):
    """Every rank has the same batch, so the mean of their gradients is that of one."""
    batch, before = small_batch(), engine.state()
    for _ in range(WARM_UP_STEPS + 1):  # so that what is compared is a replay of the CUDA graph
        engine.take_totals()
        engine.load_state(before)
        logits = engine.logits(batch[0])
        engine.train_step(*batch, lr=1.0)
    after = engine.state(SHALLOW.parameters)
    update = np.concatenate([(value - before[name]).ravel() for name, value in after.items()])
    return {"logits": logits, "loss": engine.take_totals().loss, "update": update}


def values(options):
    """The path that the self-test picked, on every GPU and through the allreduce, against the plain
    path on the CPU."""
    cluster = join(600)
    say = Terminal(cluster.is_root).say
    default = make_context(options, cluster)
    default = default.with_proven_step(Network(2), [default.settings.image_size], say)
    default = default.with_proven_decoder(say)
    path = {name: getattr(default.placement, name) for name in ("fused", "compile", "cuda_graph")}

    cases = [("lars", default.placement.dtype), ("lars", "float16"), ("adamw", "float32")]
    if options.engine == "torch":
        cases.append(("muon", "float32"))
    passed = True
    for optimizer, dtype in dict.fromkeys(cases):
        # A large epsilon keeps AdamW's first step from being the gradient's bare sign.
        update = SMALL | {"optimizer": optimizer, "adam_epsilon": 1.0}
        plain = make_context(
            options, Cluster(), device="cpu", dtype="float32", fused=False, **update
        )
        expected = one_step(start(plain, SHALLOW))
        flags = path | {"compile": path["compile"] and optimizer == "lars"}
        engine = start(make_context(options, cluster, dtype=dtype, **flags, **update), SHALLOW)
        found = one_step(engine)

        errors = {name: relative_error(found[name], expected[name]) for name in expected}
        worst = {name: cluster.allreduce_max(error)[0] for name, error in errors.items()}
        digest = hashlib.sha256(found["update"]).digest()
        same = not cluster.allreduce_any(digest != cluster.broadcast(digest))[0]
        shown = ", ".join(f"{name} {error:.1e}" for name, error in worst.items())
        say(f"{optimizer}, {engine.description}: errors of {shown}; all ranks alike: {same}")
        passed &= same and all(error < TOLERANCES[dtype] for error in worst.values())
        if dtype == "float16":
            passed &= skips_overflow(engine, say)

    passed &= decoders_agree(default, engine, say)
    return not cluster.allreduce_any(not passed)[0]


def skips_overflow(engine, say):
    engine.load_state({"loss_scale": np.float32([2**24])})
    before = engine.state(SHALLOW.tensors)
    engine.train_step(*small_batch(), lr=1.0)
    unchanged = all((value == before[name]).all() for name, value in engine.state(before).items())
    say(f"An overflowed step changes nothing: {unchanged}")
    return unchanged and engine.take_totals().skipped_steps == 1


def decoders_agree(context, engine, say):
    """Through the engine, so that the hand-over in GPU memory is checked too."""
    engine.load_state(calm_state(SHALLOW))
    batch = synthetic_batch(32)
    decoder = replace(context.decoder_config, image_size=64, batch_size=32).start()
    expected = engine.logits(PillowDecoder(64, 1).submit(batch)())
    found = engine.logits(decoder.submit(batch)())
    error = relative_error(found - expected.mean(axis=0), expected - expected.mean(axis=0))
    say(f"{decoder.description} against Pillow: {error:.1e}")
    return error < 0.2


def training(options):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--config=demo", f"--batch-size={128 // (launched_size() or 1)}"]
        output = ["--output-dir", folder, "--tensorboard=false", "--num-epochs=6"]
        return rn50(["train", *flags, *device_flags(options), *output]) == 0


def stock(options, peers=("torch-eager", "torch-compile")):
    """On the first GPU, and one peer at a time, as it has no room for them all."""
    case = {"size": int(options.image_shape), "batch": options.batch_size, "evaluate": False}
    if "torch" not in versions():
        print("PyTorch is not installed, so there is nothing to compare with")
        return True
    for peer in peers:
        names = [f"rn50-{options.engine}", peer]
        compare(argparse.Namespace(contenders=names, device=options.device, rounds=3, **case))
    return True


def autotuned(options):
    return stock(options, ["torch-max-autotune"])


def profile(options):
    """Where a step's time goes on the first GPU, by kernel."""
    context = make_context(options, Cluster())
    context = context.with_proven_step(Network(2), [context.settings.image_size], print)
    engine = start(context, Network(1000))
    step = timing.synthetic_step(engine, context.settings, context.batching)
    for _ in range(WARM_UP_STEPS):
        step()
    engine.take_totals()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        with engine.tracing(Path(file.name)):
            step()
            engine.take_totals()
        events = json.loads(Path(file.name).read_text())["traceEvents"]

    kind, microseconds = "kernel" if options.device == "gpu" else "cpu_op", Counter()
    for event in events:
        if event.get("cat") == kind:
            microseconds[event["name"][:90]] += event["dur"]
    for name, time in [("all", microseconds.total()), *microseconds.most_common(40)]:
        print(f"{time / 1000:8.2f} ms  {name}")
    return bool(microseconds)


if __name__ == "__main__":
    stages = (machine, ranks, rate, values, training, stock, autotuned, profile)
    by_name = {stage.__name__: stage for stage in stages}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=by_name)
    parser.add_argument("--engine", default="torch", choices=["torch", "mxnet"])
    parser.add_argument("--device", default="gpu", choices=["gpu", "cpu"])
    parser.add_argument("--batch-size", type=int, default=400)
    parser.add_argument("--image-shape", default="224")
    arguments = parser.parse_args()
    try:
        sys.exit(not by_name[arguments.stage](arguments))
    except RunError as error:
        complain(str(error))
        sys.exit(error.status)
