"""One run, from the variables of a sourced config_*.sh: what scripts/run_and_time.sh does."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from . import cli
from .distributed.cluster import launched_rank
from .distributed.gpus import visible_gpus
from .errors import InputError
from .settings import nvidia
from .settings.presets import BY_GPU_COUNT
from .terminal import complain

_TRAIN = Path(__file__).parent.parent / "train.py"
_MAX_RANKS = 1 << 20
# Open MPI passes no variable to another host unless told to.
_FORWARDED = ("NCCL_", "HOROVOD_", "MXNET_", "TORCH", "GLOO_", "UCX_", "RN50_", "LD_LIBRARY_PATH")


def main(argv: list[str]) -> int:
    try:
        ranks, hosts = layout(os.environ)
        argv = [*train_flags(os.environ, argv), *argv]
        if "--dry-run" in argv:
            return cli.main(["train", f"--ranks={ranks}", *argv])
        if launched_rank() is not None or (ranks == 1 and not hosts) or "--help" in argv:
            return cli.main(["train", *argv])
        if not shutil.which("mpirun"):
            raise InputError("there is no mpirun on the PATH; run scripts/setup.sh")
        os.execvp("mpirun", mpirun_command(os.environ, ranks, hosts, argv))
    except InputError as error:
        complain(str(error))
        return error.status


def layout(environment: Mapping[str, str]) -> tuple[int, list[str]]:
    """How many ranks to start, and on which hosts. No host means this one."""
    hosts = environment.get("HOSTS", "").replace(",", " ").split()
    nodes = _count(environment, "DGXNNODES") or len(hosts) or 1
    if ranks := _count(environment, "RANKS"):
        return ranks, hosts
    return nodes * (_count(environment, "DGXNGPU") or len(visible_gpus()) or 1), hosts


def train_flags(environment: Mapping[str, str], argv: list[str]) -> list[str]:
    own_config = any(word.partition("=")[0] == "--config" for word in argv)
    batch_size = _count(environment, "BATCHSIZE")
    flags = nvidia.flags_from(environment, with_defaults=bool(batch_size) and not own_config)
    if not batch_size and not own_config:
        flags["--config"] = BY_GPU_COUNT

    if batch_size and (gpus := _count(environment, "DGXNGPU")):
        # The config's global batch holds on however many ranks really start.
        total = batch_size * gpus * (_count(environment, "DGXNNODES") or 1)
        del flags["--batch-size"]
        flags["--max-batch-size"] = str(batch_size)
        if not any(word.partition("=")[0] == "--batch-size" for word in argv):
            flags["--global-batch-size"] = str(total)

    if (data := environment.get("DATADIR", "").strip()) or not own_config:
        for split in ("train", "val"):
            flags[f"--data-{split}"] = f"{data or '/data'}/{split}.rec"
    return ["--bind", *(f"{name}={value}" for name, value in flags.items())]


def mpirun_command(
    environment: Mapping[str, str], ranks: int, hosts: list[str], argv: list[str]
) -> list[str]:
    """Only options that MPICH and Open MPI share. Each rank binds itself."""
    command = ["mpirun", "-n", str(ranks), "--bind-to", "none"]
    if not hosts and _count(environment, "DGXNNODES") > 1 and not _count(environment, "RANKS"):
        raise InputError("DGXNNODES is above 1: list the nodes in HOSTS, or use scripts/run.sub")
    if hosts:
        if ranks % len(hosts):
            raise InputError(f"{ranks} ranks do not divide among the {len(hosts)} nodes in HOSTS")
        command += ["--host", ",".join(f"{host}:{ranks // len(hosts)}" for host in hosts)]

    shared = [
        f"{name}={value}" for name, value in environment.items() if name.startswith(_FORWARDED)
    ]
    return [*command, "env", *shared, sys.executable, str(_TRAIN), *argv]


def _count(environment: Mapping[str, str], name: str) -> int:
    """0 if unset."""
    text = environment.get(name, "").strip()
    if text and not (text.isdecimal() and len(text) < 9 and 0 < int(text) <= _MAX_RANKS):
        raise InputError(f"{name} must be a whole number from 1 to {_MAX_RANKS:,}, not {text!r}")
    return int(text or 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
