"""What the PyTorch engine can do. This file does not import PyTorch."""

from ...settings.schema import MachineSettings, UpdateSettings
from ..machine import Machine, compiler_obstacle
from ..protocol import FastPaths

_AMPERE = (8, 0)  # the first with bf16, and with the asynchronous copies that the kernels use


class TorchSupport:
    framework = "PyTorch"
    stores_images = True

    def obstacle(self, settings: MachineSettings, machine: Machine, ranks: int) -> str | None:
        if "torch" not in machine.packages:
            return "PyTorch is not installed: install rn50 with its [torch] extra"
        return None

    def allreduce_library(self, on_gpu: bool) -> str:
        return "NCCL" if on_gpu else "Gloo"

    def fastest_dtype(self, machine: Machine) -> str:
        if machine.gpu:
            return "bfloat16" if machine.gpu.capability >= _AMPERE else "float16"
        return "bfloat16" if machine.cpu_bfloat16 else "float32"

    def fast_paths(self, settings: MachineSettings, machine: Machine, dtype: str) -> FastPaths:
        syncs_batch_norm = isinstance(settings, UpdateSettings) and settings.bn_group > 1
        if machine.gpu is None:
            has_kernels = "numba" in machine.packages and dtype != "float16"
            return FastPaths(fused=has_kernels and not syncs_batch_norm)

        return FastPaths(
            fused=machine.gpu.capability >= _AMPERE and dtype != "float32",
            compiled=not syncs_batch_norm,  # whose collectives would cut the code into 53 pieces
            cuda_graph=True,
        )

    def faults(self, machine: Machine) -> list[str]:
        if machine.gpu and (obstacle := compiler_obstacle()):
            return [f"the fused GPU step cannot be built: {obstacle}"]
        return []
