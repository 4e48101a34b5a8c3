"""The `rn50` command: picks a subcommand, and turns a failure into one message and a status."""

import contextlib
import importlib
import io
import sys
import traceback

from . import __version__
from .distributed.cluster import Cluster
from .distributed.hardware import allow_many_open_files, keep_freed_memory
from .errors import Exit, InputError, RunError
from .settings.fields import suggest
from .settings.parser import Parser
from .terminal import Terminal, complain

COMMANDS = {
    "train": "train ResNet-50 and report the time to accuracy",
    "eval": "score a safetensors file on a validation set",
    "export": "write a model for torchvision, MXNet or ONNX",
    "prepare": "pack a data set into shuffled RecordIO",
    "verify": "decode a whole data set and name every bad image",
    "bench": "time a part of training alone",
    "doctor": "check that this machine or job can train",
    "score": "give the benchmark's score for a set of runs",
    "report": "draw one or more runs on an HTML page",
    "submit": "build a submission package and run the official checkers",
}


def main(argv: list[str] | None = None) -> int:
    keep_freed_memory()
    allow_many_open_files()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does

    cluster = Cluster()
    try:
        cluster = Cluster.join()
        return _dispatch(sys.argv[1:] if argv is None else argv, cluster)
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


def _dispatch(argv: list[str], cluster: Cluster) -> int:
    name = argv[0] if argv else "--help"
    if name in ("--help", "-h", "--version"):
        Terminal(cluster.is_root).say(f"rn50 {__version__}" if name == "--version" else _usage())
        return Exit.DONE

    with cluster.sync_errors():
        if name not in COMMANDS:
            raise InputError(f"unknown command {name}{suggest(name, COMMANDS)}")
        command = importlib.import_module(f".commands.{name}", __package__)
        parser = Parser(name, command.__doc__)
        command.add_arguments(parser)
        # Only rank 0 prints --help.
        with contextlib.redirect_stdout(sys.stdout if cluster.is_root else io.StringIO()):
            arguments = parser.parse(argv[1:])

    status: int = command.run(arguments, cluster, Terminal(cluster.is_root, arguments.json))
    return status


def _usage() -> str:
    commands = "\n".join(f"  {name:<9}{text}" for name, text in COMMANDS.items())
    return f"usage: rn50 COMMAND [--help] ...\n\n{commands}"
