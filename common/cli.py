"""The `rn50` command: picks a subcommand, and turns a failure into one message and a status."""

import contextlib
import importlib
import io
import sys
import traceback
from argparse import Namespace
from dataclasses import dataclass, field
from types import ModuleType

from . import __version__
from .distributed.cluster import Cluster
from .distributed.hardware import allow_many_open_files, keep_freed_memory
from .distributed.joining import join, launched_rank
from .errors import Exit, InputError, RunError
from .launchers import series
from .settings.fields import suggest
from .settings.parser import Parser, resolve
from .settings.schema import TimeoutSettings
from .terminal import Terminal, complain

COMMANDS = {
    "train": "train ResNet-50 and report the time to accuracy",
    "eval": "score a model on a validation set",
    "predict": "give each image's likeliest classes",
    "export": "write a model for torchvision, MXNet or ONNX",
    "prepare": "pack a data set into shuffled RecordIO",
    "verify": "decode a whole data set and name every bad image",
    "bench": "time a part of training alone",
    "doctor": "check that this machine or job can train",
    "accept": "check a cluster with the real workload, and give a verdict",
    "series": "do several runs in turn, under mpirun, Slurm or Docker",
    "score": "give the benchmark's score for a set of runs",
    "report": "draw one or more runs on an HTML page",
    "submit": "build a submission package and run the official checkers",
}


@dataclass(frozen=True)
class Request:
    command: ModuleType | None = None
    arguments: Namespace = field(default_factory=Namespace)
    timeout_seconds: float = TimeoutSettings.timeout_seconds
    mistake: InputError | None = None  # which one rank reports, once they have met


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["series"]:  # it starts ranks, and is none itself
        return series.main(argv[1:])

    keep_freed_memory()
    allow_many_open_files()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does

    cluster = Cluster()
    try:
        request = parse(argv)
        cluster = join(request.timeout_seconds)
        with cluster.sync_errors():
            if request.mistake:
                raise request.mistake
        if request.command is None:  # it has printed its help
            return Exit.DONE
        terminal = Terminal(cluster.is_root, request.arguments.json)
        return request.command.run(request.arguments, cluster, terminal)
    except RunError as error:
        if cluster.size > 1 and not error.on_every_rank:
            complain(f"{cluster.name(cluster.rank)}: {error}")
            cluster.abort(error.status)
        if cluster.is_root:
            complain(str(error))
        cluster.barrier()  # a launcher may kill rank 0 as soon as another rank exits
        return error.status
    except KeyboardInterrupt:
        if cluster.is_root:
            complain("interrupted")
        cluster.abort(Exit.INTERRUPTED)
    except Exception:
        traceback.print_exc()
        cluster.abort(Exit.FAILED)


def parse(argv: list[str]) -> Request:
    """Before the ranks meet, as that already needs the timeout."""
    name = argv[0] if argv else "--help"
    speaks = not launched_rank()
    if name in ("--help", "-h", "--version"):
        Terminal(speaks).say(f"rn50 {__version__}" if name == "--version" else _usage())
        return Request()

    try:
        if name not in COMMANDS:
            raise InputError(f"unknown command {name}{suggest(name, COMMANDS)}")
        command = importlib.import_module(f".commands.{name}", __package__)
        parser = Parser(name, command.__doc__)
        command.add_arguments(parser)
        with contextlib.redirect_stdout(sys.stdout if speaks else io.StringIO()):
            arguments = parser.parse(argv[1:])
        return Request(command, arguments, resolve(TimeoutSettings, arguments).timeout_seconds)
    except InputError as mistake:
        return Request(mistake=mistake)


def _usage() -> str:
    commands = "\n".join(f"  {name:<9}{text}" for name, text in COMMANDS.items())
    return f"usage: rn50 COMMAND [--help] ...\n\n{commands}"
