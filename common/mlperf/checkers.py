"""Runs MLCommons' own checkers on a package, and reads their verdicts."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..files import writing
from .reader import Log
from .scoring import why_no_rcp
from .submission import Package

# The package checker exits 0 whatever it finds. Users' text is never at the start of a line.
_CLEAN_PACKAGE = "INFO - PACKAGE CHECKER FOUND NO ERRORS, SUCCESS !"


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Literal["passed", "failed", "excused", "not run"]
    detail: str = ""


def run_all(package: Package, logs: tuple[Log, ...], ruleset: str) -> Iterator[Check]:
    failed = [log for log in logs if log.failure]
    for index, log in enumerate(logs):
        file = package.results / f"result_{index}.txt"
        argv = ("compliance_checker", "--usage=training", f"--ruleset={ruleset}", str(file))
        check = _run(package, f"compliance-{index}", argv)
        if check.outcome == "failed" and failed == [log]:
            check = Check(check.name, "excused", f"one run may fail, and this one {log.failure}")
        yield check

    if reason := why_no_rcp(logs):
        yield Check("rcp", "not run", reason)
    else:
        argv = (
            "rcp_checker",
            "--rcp_usage=training",
            f"--rcp_version={ruleset}",
            str(package.results),
        )
        yield _run(package, "rcp", argv)
    yield _run(package, "package", ("package_checker", package.org, "training", ruleset))


def _run(package: Package, name: str, argv: tuple[str, ...]) -> Check:
    module, *arguments = argv
    transcript = package.root / "checks" / package.org / package.system / f"{name}.log"
    # They write into the working folder, and would read the path to ours as a pattern.
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, package.org).symlink_to((package.root / package.org).absolute())
        done = subprocess.run(
            [sys.executable, "-P", "-m", f"mlperf_logging.{module}", *arguments],
            cwd=scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    with writing(transcript):
        transcript.parent.mkdir(parents=True, exist_ok=True)
        transcript.write_text(done.stdout)

    lines = done.stdout.split("\n")
    if done.returncode == 0 and (name != "package" or _CLEAN_PACKAGE in lines):
        return Check(name, "passed")
    cause = next((x for x in lines if x.startswith(("WARNING -  Required", "ERROR"))), "")
    return Check(name, "failed", f"{' '.join(cause.split()):.200}; see {transcript}".lstrip("; "))
