"""What each GPU kernel needs, with every tile, on each architecture. It needs Triton, but no GPU.

python -m benchmarks.kernel_resources [80 90 100] fails if a kernel spills registers, or if a matrix
product does without tensor cores.
"""

import argparse
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from common.engines.torch.buffers import Gradients
from common.engines.torch.gpu_kernels import cropping, tuning
from common.engines.torch.gpu_kernels.trunk import GpuTrunk
from common.engines.torch.model import ResNet
from common.engines.torch.optimizer import Optimizer
from common.model.resnet import Network
from common.settings.schema import UpdateSettings


class CompilingDriver:
    """As much of a driver as Triton's compiler asks for."""

    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: architecture  # compiled kernels are kept by device
        self.get_current_stream = lambda device: 0


def compile_all(architecture, dtype, network):
    """The trunk's kernels, from training and evaluation on tensors that hold no values."""
    kernels, run = {}, JITFunction.run

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        tile = [options[name] for name in ("ROWS", "COLUMNS", "DEPTH") if name in options]
        kernels[kernel.hash] = (f"{function.__name__} {'x'.join(map(str, tile))}", kernel)

    def every_tile(problem, tiles, launch):
        for tile in tiles:
            launch(tile)
        return tiles[0]

    triton.runtime.driver.set_active(CompilingDriver(architecture))
    JITFunction.run, tuning.choose, tuning._chosen = compile_only, every_tile, {}
    model = ResNet(network, dtype, torch.device("cpu"))
    trunk, sums = GpuTrunk(model), Gradients(dict(model.named_parameters()), accumulates=False)
    images = torch.zeros(2, 64, 64, 3, dtype=torch.uint8)
    trunk.forward(images, training=False)
    trunk.backward(trunk.forward(images, training=True), sums, lambda: None)
    for name in ("lars", "sgdw"):
        weights = {"matrix": torch.zeros(4, 4, dtype=dtype)}
        Optimizer(UpdateSettings(optimizer=name), weights, fused=True).step(torch.ones(1))
    cropping.crop(images, torch.zeros(2, 5, dtype=torch.float64), images.clone())
    JITFunction.run = run
    return sorted(kernels.values(), key=lambda named: named[0])


def registers_and_stack(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", type=int, default=[80, 90, 100])
    parser.add_argument("--dtypes", nargs="*", default=["bfloat16", "float16"])
    arguments, faults = parser.parse_args(), 0
    for architecture in arguments.architectures:
        for dtype in arguments.dtypes:
            for name, kernel in compile_all(architecture, getattr(torch, dtype), Network(2)):
                registers, spilled = registers_and_stack(kernel)
                is_slow = "tt.dot" in kernel.asm["ttir"] and "mma" not in kernel.asm["ptx"]
                faults += bool(spilled or is_slow)
                print(
                    f"sm_{architecture} {dtype} {name:<30} {kernel.metadata.num_warps} warps "
                    f"{registers:>4} registers {kernel.metadata.shared >> 10:>4} KB shared "
                    f"{spilled:>4} bytes spilled{', no tensor cores' if is_slow else ''}"
                )
    print(f"{faults} kernel(s) spill or do without tensor cores")
    sys.exit(faults > 0)
