"""Calls a function in a process of its own, so that a crash or a hang costs only that process."""

import ctypes
import json
import os
import pickle
import resource
import selectors
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from ...distributed.failures import is_out_of_memory
from ...errors import InputError, RunError

STALL_SECONDS = 120.0  # inside one call; compiling is many calls
LONGEST_SECONDS = 1200.0  # the rules allow half an hour for all of start-up
_BEAT_SECONDS = 0.25
_EXIT_SECONDS = 30.0
_LONGEST_REASON = 300
_LAUNCHER_VARIABLES = ("PMI", "OMPI_", "HYDRA_")
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1


class CallFailed(Exception):
    """`transient` marks a cause that lies outside the function, such as a lack of memory."""

    def __init__(self, reason: str, transient: bool = False, bad_input: bool = False) -> None:
        super().__init__(reason)
        self.transient = transient
        self.bad_input = bad_input  # the function raised an InputError


def call_isolated(function: Callable[[], Any]) -> Any:
    """`function` must pickle, and its result suit JSON."""
    reader, writer = os.pipe()
    code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve({writer})"
    with open(reader, "rb", buffering=0) as replies:
        with open(writer, "wb"):
            child = subprocess.Popen(
                [sys.executable, "-c", code],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=[writer],
                env={k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_VARIABLES)},
                start_new_session=True,
            )
        assert child.stdin and child.stdout
        try:
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.write(pickle.dumps(function))
            reply, output = _listen(child, replies)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # a compiler's workers too
            with suppress(subprocess.TimeoutExpired):  # a process stuck in a driver never ends
                child.wait(_EXIT_SECONDS)
            child.stdout.close()

    if not reply.endswith(b"\n"):
        raise _death(child.returncode, output)
    message = json.loads(reply)
    if "result" not in message:
        raise CallFailed(**message)
    return message["result"]


def failure_of(function: Callable[[], None]) -> str | None:
    """Why it fails in a process of its own, or None if it works."""
    try:
        call_isolated(function)
    except CallFailed as failure:
        return str(failure)
    return None


def _listen(child: subprocess.Popen[bytes], replies: Any) -> tuple[bytes, bytes]:
    """Until the child ends. Returns its reply, and the end of what it printed."""
    assert child.stdout
    reply = output = b""
    started = heard_at = time.monotonic()
    with selectors.DefaultSelector() as selector:
        selector.register(replies, selectors.EVENT_READ)
        selector.register(child.stdout, selectors.EVENT_READ)
        while not reply.endswith(b"\n"):
            has_ended = child.poll() is not None
            ready = selector.select(_BEAT_SECONDS)
            for key, _ in ready:
                chunk = os.read(key.fd, 1 << 16)
                if not chunk:
                    selector.unregister(key.fileobj)
                elif key.fileobj is replies:
                    reply = (reply + chunk).lstrip()
                    heard_at = time.monotonic()
                else:
                    output = (output + chunk)[-4096:]
            if has_ended and not ready:
                break

            if time.monotonic() - heard_at > STALL_SECONDS:
                raise CallFailed(f"it hung for {STALL_SECONDS:g} s")
            if time.monotonic() - started > LONGEST_SECONDS:
                raise CallFailed(f"it took over {LONGEST_SECONDS:g} s")
    return reply, output


def _death(status: int, output: bytes) -> CallFailed:
    how = f"ended with status {status}"
    if status < 0:
        how = f"crashed ({signal.strsignal(-status)})"
    last_lines = output.decode(errors="replace").strip().splitlines()[-1:]
    reason = ": ".join([f"its process {how}", *last_lines])
    return CallFailed(reason[:_LONGEST_REASON], transient=-status in _OUTSIDE_SIGNALS)


def serve(replies: int) -> NoReturn:
    """The child's side. It writes a space for each sign of life, then one line of JSON."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_report_progress, args=[replies], daemon=True).start()
    try:
        message = {"result": pickle.load(sys.stdin.buffer)()}
    except Exception as error:
        message = {
            "reason": _in_one_line(error),
            "transient": isinstance(error, OSError) or is_out_of_memory(error),
            "bad_input": isinstance(error, InputError),
        }
    os.write(replies, json.dumps(message).encode() + b"\n")
    os._exit(0)


def _report_progress(replies: int) -> None:
    """A kernel that never ends keeps a core busy, so only Python moving on counts as progress."""
    main = threading.main_thread().ident or 0
    before = None
    while True:
        frame = sys._current_frames()[main]
        now = (frame, frame.f_lasti)
        if now != before:
            os.write(replies, b" ")
        before = now
        time.sleep(_BEAT_SECONDS)


def _in_one_line(error: Exception) -> str:
    text = str(error)
    if not isinstance(error, RunError):
        text = "".join(traceback.format_exception_only(error))
    return " ".join(text.split())[:_LONGEST_REASON]
