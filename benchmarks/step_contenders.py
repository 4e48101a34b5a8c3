"""One contender of benchmarks/step_speed.py, as a process that runs steps when it is told to."""

import json
import os
import sys
import time
import types

import numpy as np

from common.acceptance import timing
from common.distributed import hardware
from common.distributed.cluster import Cluster
from common.model.resnet import Network
from common.settings.schema import BenchStepSettings
from common.training.context import RunContext


def rn50(case, engine):
    hardware.keep_freed_memory()
    settings = BenchStepSettings(
        engine=engine,
        device=case.device,
        batch_size=case.batch,
        global_batch_size=None,
        image_shape=str(case.size),
        evaluate=case.evaluate,
    )
    context, network = RunContext.check(settings, Cluster(), []), Network(1000)
    context = context.with_proven_step(network, [] if case.evaluate else [case.size], print)
    engine = context.start_engine(network, network.initial_state(0), settings)
    return timing.synthetic_step(engine, settings, context.batching), engine.take_totals


def stock_torch(case, compile_mode=None, keep_memory=False):
    """Its batch is already normalised and on the device, which rn50's is not."""
    import torch

    from benchmarks.stock_resnet import resnet50

    if keep_memory:
        hardware.keep_freed_memory()
    device = "cuda" if case.device == "gpu" else "cpu"
    torch.backends.cudnn.benchmark = True
    model = resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, weight_decay=5e-5, foreach=True)
    images = torch.randn(case.batch, case.size, case.size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(1000, (case.batch,), device=device)
    model.train(not case.evaluate)
    forward = torch.compile(model, mode=compile_mode, dynamic=False) if compile_mode else model

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        half = torch.autocast(device, torch.bfloat16, enabled=uses_bfloat16(case))
        with half, torch.inference_mode(case.evaluate):
            loss = torch.nn.functional.cross_entropy(forward(images), labels, label_smoothing=0.1)
        if not case.evaluate:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return step, torch.cuda.synchronize if device == "cuda" else lambda: None


def mxnet_module(case):
    """The model zoo's ResNet-50 is v1, with fewer FLOPs, so this builds v1.5 from stock layers."""
    import mxnet as mx

    def conv_norm(x, unit):
        geometry = {
            "kernel": (unit.kernel,) * 2,
            "stride": (unit.stride,) * 2,
            "pad": (unit.padding,) * 2,
        }
        x = mx.sym.Convolution(x, num_filter=unit.outputs, no_bias=True, **geometry)
        return mx.sym.BatchNorm(x, eps=1e-5, momentum=0.9, fix_gamma=False)

    def relu(x):
        return mx.sym.Activation(x, "relu")

    network = Network(1000)
    x = relu(conv_norm(mx.sym.var("data"), network.stem))
    x = mx.sym.Pooling(x, (3, 3), "max", stride=(2, 2), pad=(1, 1))
    for block in network.blocks:
        y = relu(conv_norm(relu(conv_norm(x, block.first)), block.middle))
        x = relu(conv_norm(y, block.last) + (conv_norm(x, block.shortcut) if block.shortcut else x))
    x = mx.sym.FullyConnected(mx.sym.Pooling(x, (1, 1), "avg", global_pool=True), num_hidden=1000)
    module = mx.mod.Module(mx.sym.SoftmaxOutput(x, name="softmax", smooth_alpha=0.1))
    images = mx.nd.random.normal(shape=(case.batch, 3, case.size, case.size))
    batch = mx.io.DataBatch([images], [mx.nd.array(np.arange(case.batch) % 1000)])
    module.bind([("data", images.shape)], [("softmax_label", (case.batch,))], not case.evaluate)
    module.init_params(mx.init.Xavier("gaussian", "in", 2))
    if case.evaluate:
        return lambda: module.forward(batch), mx.nd.waitall
    rates = {"learning_rate": 1e-4, "momentum": 0.9, "wd": 5e-5}
    module.init_optimizer(optimizer="lars", optimizer_params=rates)
    return lambda: (module.forward_backward(batch), module.update()), mx.nd.waitall


def ceiling(case):
    """A matrix product with the step's FLOPs, at the best rate that the machine's library gives."""
    import torch

    device, side = ("cuda", 8192) if case.device == "gpu" else ("cpu", 2048)
    dtype = torch.bfloat16 if uses_bfloat16(case) else torch.float32
    a, b, c = torch.randn(3, side, side, device=device).to(dtype)
    flops = Network(1000).flops(case.size, training=not case.evaluate) * case.batch
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    return lambda: torch.mm(a, b, out=c), wait, flops / (2 * side**3)


def uses_bfloat16(case):
    """Where the chip lacks it, bf16 is emulated and far slower than fp32."""
    return case.device == "gpu" or hardware.cpu_has_bfloat16()


CONTENDERS = {
    "rn50-torch": lambda case: rn50(case, "torch"),
    "rn50-mxnet": lambda case: rn50(case, "mxnet"),
    "torch-eager": stock_torch,
    "torch-eager-malloc": lambda case: stock_torch(case, keep_memory=True),
    "torch-compile": lambda case: stock_torch(case, "default"),
    "torch-max-autotune": lambda case: stock_torch(case, "max-autotune"),
    "mxnet-module": mxnet_module,
    "ceiling": ceiling,
}


def serve(name, case, replies):
    """Each line in asks for that many steps. Each line out is their speed and the peak memory."""
    step, wait, *calls_a_step = CONTENDERS[name](case)
    for line in sys.stdin:
        steps, started = int(line), time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        seconds = (time.perf_counter() - started) / steps * (calls_a_step or [1])[0]
        memory = hardware.peak_memory_mb()
        if case.device == "gpu" and "torch" in sys.modules:
            memory = sys.modules["torch"].cuda.max_memory_reserved() >> 20
        print(json.dumps([case.batch / seconds, memory]), file=replies, flush=True)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = str(hardware.cores_per_rank(Cluster()))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # frameworks print
    serve(sys.argv[1], types.SimpleNamespace(**json.loads(sys.argv[2])), replies)
