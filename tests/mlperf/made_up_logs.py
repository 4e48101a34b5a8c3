"""Logs of closed ImageNet runs that never took place."""

import json
from datetime import datetime

from tests.support import plan, write

HOSTILE = "<script>alert(1)</script> $(touch x) ../*[a] $\\frac$"
LOGGED = plan("imagenet-8xh100", 8)["logged"]


def closed_log(
    index, minutes, epochs=35, top1=0.76, platform="Test", benchmark="resnet", day="2024-05-01"
):
    start = int(datetime.fromisoformat(day).timestamp()) * 1000 + index * 10**7
    end = start + round(minutes * 60_000)
    header = {"benchmark": benchmark, "org": "Org", "division": "closed", "status": "onprem"}
    events = [
        (start, f"submission_{k}", v, {}) for k, v in (header | {"platform": platform}).items()
    ]
    facts = LOGGED | {"seed": index, "train_samples": 1_281_167, "eval_samples": 50_000}
    events += [(start, key, value, {}) for key, value in ({"cache_clear": True} | facts).items()]
    events += [(start, key, None, {}) for key in ("init_start", "init_stop", "run_start")]
    for epoch in range(1, epochs + 1):
        for key, at in (("epoch_start", epoch - 1), ("epoch_stop", epoch)):
            events.append((start + (end - start) * at // epochs, key, None, {"epoch_num": epoch}))
    for key, value in (("eval_start", None), ("eval_stop", None), ("eval_accuracy", top1)):
        events.append((end, key, value, {"epoch_num": epochs}))
    events.append((end, "run_stop", None, {"status": "success" if top1 >= 0.759 else "aborted"}))
    entries = (
        {"time_ms": at, "key": key, "value": value, "metadata": {"file": "f", "lineno": 1} | extra}
        for at, key, value, extra in events
    )
    return "".join(f":::MLLOG {json.dumps(entry)}\n" for entry in entries)


def write_set(folder, minutes, missed=(), **options):
    for index, each in enumerate(minutes):
        text = closed_log(index, each, **{"top1": 0.75} if index in missed else {}, **options)
        write(folder / f"result_{index}.txt", text)
    return folder
