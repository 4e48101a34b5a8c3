"""The choice of engine, precision and path."""

import pytest

from common.distributed.cluster import Cluster
from common.distributed.gpus import Gpu
from common.engines.machine import Machine
from common.engines.selection import place
from common.errors import InputError
from common.settings.schema import MachineSettings

A100, H100, V100 = Gpu("A100", (8, 0)), Gpu("H100", (9, 0)), Gpu("V100", (7, 0))
EVERYTHING = {"mxnet", "mxnet-cuda", "horovod", "torch"}


def placed(gpu, packages=EVERYTHING, **settings):
    machine = Machine(0 if gpu else None, gpu, packages, cores=4, cpu_bfloat16=True)
    placement = place(MachineSettings(**settings), machine, Cluster())
    return placement.engine, placement.device, placement.dtype, placement.fused


def test_the_engine_suits_the_device():
    assert placed(None) == ("mxnet", "cpu", "float32", False)
    assert placed(A100) == placed(Gpu("L40S", (8, 9))) == ("mxnet", "gpu", "float16", False)
    assert placed(H100) == ("torch", "gpu", "bfloat16", True)
    assert placed(V100, {"mxnet", "torch"}) == ("torch", "gpu", "float16", False)
    assert placed(None, {"torch"}) == ("torch", "cpu", "bfloat16", False)


def test_an_impossible_choice_names_the_way_out():
    with pytest.raises(InputError, match=r"no code for the H100 \(sm_90\).*--engine torch"):
        placed(H100, engine="mxnet")
    with pytest.raises(InputError, match=r"setup.sh mxnet.*\[torch\] extra"):
        placed(None, set())
    with pytest.raises(InputError, match="shows no GPU"):
        Machine.probe(MachineSettings(device="gpu"), Cluster())
