"""Draw one or more runs, ours or others', on one self-contained HTML page."""

from argparse import Namespace
from contextlib import closing
from pathlib import Path

from ..distributed.cluster import Cluster
from ..errors import Exit, InputError
from ..files import reading, write_whole, writing
from ..mlperf.reader import read_logs
from ..mlperf.submission import folder_name
from ..report import page
from ..report.history import History
from ..report.layout import GENERATOR
from ..report.tensorboard import Board
from ..settings.parser import Parser, resolve
from ..settings.schema import ReportSettings
from ..terminal import Terminal

_HEAD_BYTES = 200


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", help="logs, or folders of logs or runs")
    parser.add_settings(ReportSettings)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    cluster.refuse_ranks("report")
    settings = resolve(ReportSettings, arguments)
    _refuse_to_replace(settings.output, settings.tensorboard)
    runs = [History.of(log) for log in read_logs(arguments.runs)]
    for each in runs:
        if each.log.cut_off:
            terminal.say(f"{each.log.path} {each.log.failure}; the page shows what it has")

    path = settings.output
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, page.render(runs, settings.ruleset).encode(errors="replace"))
    if settings.tensorboard:
        _write_events(runs, settings.tensorboard)
    terminal.result({"report": str(path), "runs": len(runs)}, f"Wrote {path}")
    return Exit.DONE


def _write_events(runs: list[History], folder: Path) -> None:
    for index, (name, history) in enumerate(zip(page.run_names(runs), runs, strict=True)):
        with closing(Board(folder / f"{index}-{folder_name(name)}")) as board:
            for row in history.rows:
                board.add(row, history.log.started + row["seconds"])


def _refuse_to_replace(path: Path, board_folder: Path | None) -> None:
    with reading(path):
        if path.exists():
            with path.open("rb") as file:
                if GENERATOR.encode() not in file.read(_HEAD_BYTES):
                    raise InputError(f"{path} is not a report of rn50's; give another --output")
        if board_folder and board_folder.exists() and any(board_folder.iterdir()):
            raise InputError(f"{board_folder} is not empty; give another --tensorboard")
