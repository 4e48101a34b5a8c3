"""Do NEXP runs in turn, each with a seed, a folder and a log of its own in LOGDIR/DATESTAMP.

Other flags go to `rn50 train`. Started again with the same DATESTAMP, a series keeps the runs that
have ended and does the rest.
"""

from __future__ import annotations

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from ..errors import Exit, InputError, RunError
from ..files import writing
from . import variables
from .ledger import Ledger
from .starters import Docker, Mpirun, Slurm

_STARTERS = {"mpirun": Mpirun, "slurm": Slurm, "docker": Docker}
_USUAL_RUNS = 5
_TIME_LIMIT_SIGNAL = signal.SIGUSR1  # which scripts/run.sub asks Slurm for
_SIGNAL_LAG_SECONDS = 2.0  # a scheduler may signal the ranks before it signals the series
# How launchers report ranks that SIGTERM or SIGINT ended, as during start-up. MPICH also gives 15
# where it cannot start, which should end the series too.
_SIGNALLED = (Exit.STOPPED, Exit.INTERRUPTED, 143, 15, -15, -2)
_CANNOT_START = (Exit.BAD_INPUT, 125, 126, 127)

# Prints the host's name only if the kernel counted the drop.
_DROP_CACHES = """
drops() { grep '^drop_pagecache ' /proc/vmstat; }
before=$(drops); sync
{ echo 3 >/proc/sys/vm/drop_caches || sudo -n /sbin/sysctl vm.drop_caches=3; } >/dev/null 2>&1
if [ "$(drops)" != "$before" ]; then uname -n
else echo "rn50: could not drop the caches of $(uname -n), so cache_clear will be false" >&2; fi
"""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rn50 series", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--launcher", choices=_STARTERS, help="default: slurm inside an allocation, else mpirun"
    )
    arguments, flags = parser.parse_known_args(argv)
    launcher = arguments.launcher or ("slurm" if "SLURM_JOB_ID" in os.environ else "mpirun")

    try:
        logs = Path(os.environ.get("LOGDIR") or "results").resolve()
        return Series(_STARTERS[launcher](os.environ, logs), flags).run()
    except RunError as error:
        print(f"rn50: error: {error}", file=sys.stderr)
        return error.status


class Series:
    def __init__(self, starter: Mpirun, flags: list[str]) -> None:
        environment = starter.environment
        self._starter = starter
        self._flags = flags
        self._runs = variables.count(environment, "NEXP") or _USUAL_RUNS
        self._first_seed = environment.get("SEED", "").strip()
        if not re.fullmatch(r"\d{0,18}", self._first_seed):
            raise InputError("SEED must be a whole number")

        # A requeued job keeps its number.
        usual = (
            f"job-{starter.job}" if isinstance(starter, Slurm) else time.strftime("%Y%m%d-%H%M%S")
        )
        self._name = environment.get("DATESTAMP") or usual
        self._resumes_runs = any(flag.partition("=")[0] == "--resume" for flag in flags)
        self._signals: set[int] = set()
        self._child: subprocess.Popen[bytes] | None = None

    def run(self) -> int:
        starter = self._starter
        if "--dry-run" in self._flags:
            with writing(starter.logs):
                starter.logs.mkdir(parents=True, exist_ok=True)
            starter.prepare()
            return self._start(starter.run(f"{self._name}/run_1", self._flags)).wait()

        recipe = {"flags": self._flags, **variables.of_the_recipe(starter.environment)}
        ledger = Ledger(starter.logs / self._name, recipe)
        for kind in (signal.SIGTERM, signal.SIGINT, _TIME_LIMIT_SIGNAL):
            signal.signal(kind, self._note_signal)
        starter.prepare()

        worst = 0
        has_advanced = self._resumes_runs
        for number in range(1, self._runs + 1):
            name = f"run_{number}"
            status = ledger.status_of(name)
            if status is None:
                status = self._run_one(number, ledger)
                if status in _CANNOT_START:
                    return status
                if ledger.status_of(name) is None:
                    return self._stop(status, has_advanced)
                has_advanced = True
            else:
                _say(f"Run {number} of {self._runs} has ended already, and is kept")
            worst = status or worst  # one failed run still leaves a score
        return worst

    def _run_one(self, number: int, ledger: Ledger) -> int:
        """Records the run in the ledger, unless it was interrupted or could not start."""
        name = f"run_{number}"
        if self._signals:
            return Exit.STOPPED
        if not self._resumes_runs and (place := ledger.set_aside(name)):
            _say(f"Run {number} was interrupted, so it starts afresh; its output is in {place}")
        _say(f"Run {number} of {self._runs}, into {ledger.folder / name}")

        environment = self._starter.environment
        if self._first_seed:  # else each run draws its own
            environment["SEED"] = str(int(self._first_seed) + number - 1)
        environment["RN50_CACHES_DROPPED"] = self._drop_caches()
        if self._signals:
            return Exit.STOPPED

        command = self._starter.run(f"{self._name}/{name}", self._flags)
        status = self._follow(command, ledger.folder / f"{name}.log")
        if status in (*_SIGNALLED, *_CANNOT_START):
            return status
        if status not in (Exit.DONE, Exit.TARGET_MISSED):
            time.sleep(_SIGNAL_LAG_SECONDS)
            if self._signals:
                return Exit.STOPPED
        ledger.record(name, status)
        return status

    def _stop(self, status: int, has_advanced: bool) -> int:
        starter = self._starter
        if isinstance(starter, Slurm) and _TIME_LIMIT_SIGNAL in self._signals:
            if not has_advanced:
                raise RunError(
                    "no run fitted into the job's time limit; give sbatch a longer --time"
                )
            _say("The time limit is near, so the job is queued again for the remaining runs")
            if starter.requeue():
                return Exit.STOPPED
        _say(f"The series stops here. To carry on, start it again with DATESTAMP={self._name}")
        is_ctrl_c = status == Exit.INTERRUPTED or self._signals == {signal.SIGINT}
        return Exit.INTERRUPTED if is_ctrl_c and status != Exit.STOPPED else Exit.STOPPED

    def _note_signal(self, number: int, _frame: object) -> None:
        """A terminal's Ctrl-C reaches the run by itself."""
        self._signals.add(number)
        if self._child and number != signal.SIGINT:
            self._starter.stop(self._child)

    def _drop_caches(self) -> str:
        """Returns the hosts on which that worked."""
        if self._starter.environment.get("CLEAR_CACHES", "").strip() == "0":
            return ""
        job = self._start(self._starter.on_each_node(["sh", "-c", _DROP_CACHES]), subprocess.PIPE)
        hosts, _ = job.communicate()
        return "" if job.returncode else hosts.decode(errors="replace")

    def _follow(self, command: list[str], log: Path) -> int:
        """Its output goes to the terminal and into the log."""
        with writing(log), log.open("ab", buffering=0) as file:
            self._child = job = self._start(command, subprocess.PIPE, subprocess.STDOUT)
            assert job.stdout
            for line in job.stdout:
                file.write(line)
                _show(line)
        self._child = None
        return job.wait()

    def _start(
        self, command: list[str], stdout: int | None = None, stderr: int | None = None
    ) -> subprocess.Popen[bytes]:
        try:
            environment = self._starter.environment
            return subprocess.Popen(command, stdout=stdout, stderr=stderr, env=environment)
        except OSError as error:
            raise InputError(f"cannot start {command[0]}: {error.strerror}") from None


def _say(line: str) -> None:
    _show(os.fsencode(line) + b"\n")


def _show(line: bytes) -> None:
    with suppress(BrokenPipeError):
        os.write(1, line)
