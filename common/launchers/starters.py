"""The command that starts one run, under each launcher."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ..errors import InputError
from . import sourced, variables

_PACKAGE = Path(__file__).parents[1]
_IN_THE_IMAGE = "/opt/rn50/scripts/run_and_time.sh"
_INFINIBAND = Path("/dev/infiniband")
_CACHE = ".cache"  # in LOGDIR, so that only a series' first container compiles
_CACHE_VARIABLES = {
    "XDG_CACHE_HOME": f"/results/{_CACHE}",
    "TRITON_HOME": f"/results/{_CACHE}",
    "TORCHINDUCTOR_CACHE_DIR": f"/results/{_CACHE}/inductor",
    "CUDA_CACHE_PATH": f"/results/{_CACHE}/cuda",
}


def python_module(name: str = "") -> list[str]:
    """Runs this very copy of rn50 from any folder, whether it is installed or a checkout."""
    package = __name__.partition(".")[0]
    command = [sys.executable, "-P", "-m", f"{package}.{name}" if name else package]
    if package != "common":
        return command
    # With -P, a folder named common in the working folder, such as NVIDIA's, cannot stand in.
    search_path = [str(_PACKAGE.parent), os.environ.get("PYTHONPATH", "")]
    return ["env", f"PYTHONPATH={os.pathsep.join(filter(None, search_path))}", *command]


class Mpirun:
    """On this node, or on those in HOSTS."""

    def __init__(self, environment: Mapping[str, str], logs: Path) -> None:
        self.environment = dict(environment)
        self.logs = logs

    def prepare(self) -> None:
        """Once, before the first run."""

    def on_each_node(self, command: list[str]) -> list[str]:
        hosts = variables.hosts(self.environment)
        mpirun = ["mpirun", "-n", str(len(hosts)), "--host", ",".join(hosts)]
        return [*mpirun, *command] if hosts else command

    def run(self, folder: str, flags: list[str]) -> list[str]:
        """`folder` is relative to LOGDIR."""
        return [*python_module("launch"), f"--output-dir={self.logs / folder}", *flags]

    def stop(self, run: subprocess.Popen[bytes]) -> None:
        run.terminate()


class Docker(Mpirun):
    """On this node, each run in a fresh container of the image CONT."""

    def __init__(self, environment: Mapping[str, str], logs: Path) -> None:
        super().__init__(environment, logs)
        if not environment.get("CONT"):
            raise InputError("set CONT to an image made by: docker build --target torch -t rn50 .")
        self._data = environment.get("DATADIR")
        if self._data and not os.path.isdir(self._data):
            raise InputError(f"DATADIR is not a folder: {self._data}")

    def on_each_node(self, command: list[str]) -> list[str]:
        return command

    def run(self, folder: str, flags: list[str]) -> list[str]:
        environment = self.environment
        options = ["--rm", "--init", f"--user={os.getuid()}:{os.getgid()}"]
        # A config names the host's interfaces, and NCCL pins memory.
        options += ["--network=host", "--uts=host", "--ipc=host", "--ulimit=memlock=-1"]
        if _INFINIBAND.is_dir():
            options.append(f"--device={_INFINIBAND}")
        gpus = environment.get("GPUS") or "all"
        if gpus != "none":
            options += ["--gpus", gpus]

        options.append(_mount(self.logs, "/results"))
        own = {"HOME": "/tmp", "USER": "rn50", **_CACHE_VARIABLES}
        if self._data:
            options.append(_mount(Path(self._data).resolve(), "/data,readonly"))
            own["DATADIR"] = "/data"
        options += [f"--env={name}" for name in variables.for_containers(environment)]
        options += [f"--env={name}={value}" for name, value in own.items()]

        docker = [environment.get("DOCKER") or "docker", "run", *options, "--", environment["CONT"]]
        return [*docker, _IN_THE_IMAGE, f"--output-dir=/results/{folder}", *flags]


class Slurm(Mpirun):
    """Inside an allocation, with one task a GPU. With CONT set, they run in it through Pyxis."""

    def __init__(self, environment: Mapping[str, str], logs: Path) -> None:
        super().__init__(environment, logs)
        self.job = environment.get("SLURM_JOB_ID", "")
        self._nodes = variables.count(environment, "SLURM_JOB_NUM_NODES")
        if not self.job or not self._nodes:
            raise InputError("a series under Slurm must be started by sbatch or inside salloc")
        self._tasks = (
            variables.count(environment, "SLURM_NTASKS_PER_NODE")
            or sourced.gpus_per_node(environment)
            or variables.count(environment, "SLURM_GPUS_ON_NODE")
            or 1
        )
        self._image = environment.get("CONT")
        self._container = f"--container-name=rn50-{self.job}"
        self.environment["RANKS"] = str(self._nodes * self._tasks)

    def prepare(self) -> None:
        if self._image:
            image = f"--container-image={self._image}"
            if subprocess.run(self.on_each_node([image, self._container, "true"])).returncode:
                raise InputError(f"Pyxis could not import {self._image}")

    def on_each_node(self, command: list[str]) -> list[str]:
        return ["srun", f"--ntasks={self._nodes}", "--ntasks-per-node=1", "--mpi=none", *command]

    def run(self, folder: str, flags: list[str]) -> list[str]:
        srun = ["srun", f"--ntasks={self._nodes * self._tasks}", f"--ntasks-per-node={self._tasks}"]
        srun += [f"--mpi={self._mpi()}", "--cpu-bind=none", "--kill-on-bad-exit=1"]
        if not self._image:
            return [*srun, *super().run(folder, flags)]

        mounts = [f"{self.logs}:/results"]
        own = {"RN50_VENV": "/opt/rn50/.venv", **_CACHE_VARIABLES}
        if data := self.environment.get("DATADIR"):
            mounts.append(f"{data}:/data:ro")
            own["DATADIR"] = "/data"
        srun += [self._container, f"--container-mounts={','.join(mounts)}"]
        assignments = [f"{name}={value}" for name, value in own.items()]
        return [
            *srun,
            "env",
            *assignments,
            _IN_THE_IMAGE,
            f"--output-dir=/results/{folder}",
            *flags,
        ]

    def stop(self, run: subprocess.Popen[bytes]) -> None:
        """srun would answer a signal by killing its tasks."""
        subprocess.run(["scancel", "--signal=TERM", self.job])

    def requeue(self) -> bool:
        return subprocess.run(["scontrol", "requeue", self.job]).returncode == 0

    def _mpi(self) -> str:
        if given := self.environment.get("SLURM_MPI_TYPE"):
            return given
        if self._image or not shutil.which("mpirun"):
            return "pmi2"
        version = subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout
        return "pmix" if "Open MPI" in version or "OpenRTE" in version else "pmi2"


def _mount(source: Path, target: str) -> str:
    """A path with a comma or a quote needs the quoting of CSV."""
    quoted = str(source).replace('"', '""')
    return f'--mount=type=bind,"source={quoted}",target={target}'
