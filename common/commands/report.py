"""Draw one or more runs, ours or others', on one self-contained HTML page."""

from argparse import Namespace
from pathlib import Path

from ..cluster import Cluster
from ..config import ReportSettings
from ..errors import Exit, InputError
from ..files import reading, write_whole, writing
from ..flags import Parser, resolve
from ..results import report
from ..results.board import Board
from ..results.history import History
from ..results.logs import read_logs
from ..results.submission import folder_name
from ..terminal import Terminal

_HEAD_BYTES = 200


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", help="logs, or folders of logs or runs")
    parser.add_settings(ReportSettings)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    cluster.refuse_ranks("report")
    settings = resolve(ReportSettings, arguments)
    page, board_folder = settings.output, settings.tensorboard
    _refuse_to_replace(page, board_folder)
    runs = [History.of(log) for log in read_logs(arguments.runs)]
    for each in runs:
        if each.log.cut_off:
            terminal.say(f"{each.log.path} {each.log.failure}; the page shows what it has")
    with writing(page):
        page.parent.mkdir(parents=True, exist_ok=True)
    write_whole(page, report.render(runs, settings.ruleset).encode(errors="replace"))
    if board_folder:
        for index, (name, each) in enumerate(zip(report.run_names(runs), runs, strict=True)):
            board = Board(board_folder / f"{index}-{folder_name(name)}")
            for row in each.rows:
                board.add(row, each.log.started + row["seconds"])
    terminal.result({"report": str(page), "runs": len(runs)}, f"Wrote {page}")
    return Exit.DONE


def _refuse_to_replace(page: Path, board_folder: Path | None) -> None:
    with reading(page):
        if page.exists():
            with page.open("rb") as file:
                if report.GENERATOR.encode() not in file.read(_HEAD_BYTES):
                    raise InputError(f"{page} is not a report of rn50's; give another --output")
        if board_folder and board_folder.exists() and any(board_folder.iterdir()):
            raise InputError(f"{board_folder} is not empty; give another --tensorboard")
