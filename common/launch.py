"""One run, from the variables of a sourced config_*.sh: what scripts/run_and_time.sh does."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from . import cli
from .distributed.gpus import visible_gpus
from .distributed.joining import launched_rank
from .errors import InputError
from .launchers import sourced, variables
from .launchers.starters import python_module
from .settings import nvidia
from .settings.presets import BY_GPU_COUNT
from .terminal import complain, warn

_DEFAULT_DATA = Path("/data")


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
    hosts = variables.hosts(environment)
    nodes = sourced.nodes(environment) or len(hosts) or 1
    if ranks := variables.count(environment, "RANKS"):
        return ranks, hosts
    return nodes * (sourced.gpus_per_node(environment) or len(visible_gpus()) or 1), hosts


def train_flags(environment: Mapping[str, str], argv: list[str]) -> list[str]:
    typed = {word.partition("=")[0] for word in argv}
    own_config = "--config" in typed
    batch_size = variables.count(environment, "BATCHSIZE")
    if not own_config and "--help" not in typed:
        sourced.refuse_partial(environment, bool(typed & {"--batch-size", "--global-batch-size"}))

    flags = nvidia.flags_from(environment, with_defaults=bool(batch_size) and not own_config)
    if not batch_size and not own_config:
        flags["--config"] = BY_GPU_COUNT
        if not launched_rank():
            warn(f"No config is exported, so a preset runs; to follow one: {sourced.EXPORT_REMEDY}")

    # The config's global batch holds on however many ranks really start.
    gpus = sourced.gpus_per_node(environment) * (sourced.nodes(environment) or 1)
    if batch_size and (gpus or "--global-batch-size" in typed):
        flags["--max-batch-size"] = flags.pop("--batch-size")
        if gpus and "--batch-size" not in typed:
            flags["--global-batch-size"] = str(batch_size * gpus)

    data = environment.get("DATADIR", "").strip()
    plans_without_data = "--dry-run" in typed and not (_DEFAULT_DATA / "train.rec").exists()
    if data or not (own_config or plans_without_data):
        for split in ("train", "val"):
            flags[f"--data-{split}"] = f"{data or _DEFAULT_DATA}/{split}.rec"
    return ["--bind", *(f"{name}={value}" for name, value in flags.items())]


def mpirun_command(
    environment: Mapping[str, str], ranks: int, hosts: list[str], argv: list[str]
) -> list[str]:
    """Only options that MPICH and Open MPI share. Each rank binds itself."""
    command = ["mpirun", "-n", str(ranks), "--bind-to", "none"]
    if not hosts and sourced.nodes(environment) > 1 and not variables.count(environment, "RANKS"):
        raise InputError("the config has several nodes: list them in HOSTS, or use scripts/run.sub")
    if hosts:
        if ranks % len(hosts):
            raise InputError(f"{ranks} ranks do not divide among the {len(hosts)} nodes in HOSTS")
        command += ["--host", ",".join(f"{host}:{ranks // len(hosts)}" for host in hosts)]

    # Open MPI passes no variable to another host unless told to.
    shared = [f"{name}={value}" for name, value in variables.for_hosts(environment).items()]
    return [*command, "env", *shared, *python_module(), "train", *argv]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
