"""The HTML page, and TensorBoard's events."""

import html.parser
import json
import re

import pytest

from common.mlperf.reader import read_log
from common.report.history import History
from tests.mlperf.made_up_logs import HOSTILE, closed_log, write_set
from tests.support import rn50, scalars, write


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.slow
def test_the_report_stands_alone_and_keeps_text_as_text(tmp_path):
    runs = write_set(tmp_path / "runs", [14, 28], platform=HOSTILE)
    (runs / "result_1.txt").rename(runs / "result_<img src=x>.txt")
    done = rn50("report", runs, "--output", tmp_path / "r.html", "--tensorboard", tmp_path / "tb")
    assert done.returncode == 0, done.stderr
    page = Page(tmp_path / "r.html")
    assert not {"script", "img", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert {HOSTILE, "result_<img src=x>.txt", "seed", "53,382"} <= set(page.texts)
    assert 'id="published"' in (tmp_path / "r.html").read_text()
    assert scalars(tmp_path / "tb/0-result_0.txt")["eval/top1"] == [(35, pytest.approx(0.76))]
    refused = rn50("report", runs, "--output", runs / "result_0.txt")
    assert (refused.returncode, read_log(runs / "result_0.txt").outcome()["minutes"]) == (2, 14)


def test_a_resumed_run_shows_each_step_once(tmp_path):
    rows = [
        {"event": "step", "epoch": 1, "seconds": 0, "step": step} for step in (1, 2, 3, 0, 3, 4)
    ]
    rows[3] = {"event": "resume", "step": 2}
    write(tmp_path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows) + '{"ev')
    history = History.of(read_log(write(tmp_path / "result.txt", closed_log(0, 1))))
    assert history.column("step", "step") == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_comparison_gives_each_set_one_colour_its_score_and_the_ratio(tmp_path):
    ours = write_set(tmp_path / "ours", [10] * 5, platform="ours")
    theirs = write_set(tmp_path / "theirs", [15] * 5, platform="theirs")
    assert rn50("report", theirs, ours, "--output", tmp_path / "r.html").returncode == 0
    text = (tmp_path / "r.html").read_text()
    assert len(set(re.findall(r"border-color: (#\w+)", text))) == 2
    assert (text.count("Score: "), ">1.50x<" in text) == (2, True)
    order = [text.index(part) for part in ("Score: ", "Nearest published", ">Date<", "<svg")]
    assert order == sorted(order)
