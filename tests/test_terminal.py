from types import SimpleNamespace

from common import terminal


def test_the_time_left_follows_the_latest_pace(monkeypatch, capsys):
    clock = iter([0, 10, 110])
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with terminal.Terminal().progress(120, "steps") as advance:
        advance(100, "shallow")
        advance(10, "whole")

    assert capsys.readouterr().out.splitlines() == [
        "100/120 steps  shallow  0:00:02 left",
        "110/120 steps  whole  0:01:40 left",
    ]
