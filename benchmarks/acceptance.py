"""How far `rn50 accept` can be believed: python -m benchmarks.acceptance STUDY

faults     plants each fault in the last of two CPU ranks, and prints the findings
sound      repeats it on the sound machine, and counts the verdicts
estimate   compares its estimate with the real run of a small job
scale      times the analysis of made-up timings for 3,584 ranks, and writes the page
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np

from common.acceptance import devices, judging, links, results, same_answer, soak, suite
from common.acceptance.diagnosis import Findings
from common.acceptance.health import judge_health
from common.distributed.cluster import Cluster
from common.mlperf import published
from common.report import accept_page
from tests.support import launch, rn50

SMALL = ("--device=cpu", "--image-shape=32", "--batch-size=16", "--num-classes=10")


def accept(options, fault, *flags):
    with tempfile.TemporaryDirectory() as folder:
        words = ["-m", "tests.faulty_cluster", fault, "accept", f"--output-dir={folder}", *SMALL]
        words += [f"--engine={options.engine}", f"--minutes={options.minutes}", "--json", *flags]
        done = launch(
            *words, ranks=2, env=os.environ | {"WHOLE": "1" * options.whole}, timeout=None
        )
    assert done.returncode in (0, 3), done.stderr
    return json.loads(done.stdout)


def show(title, report):
    print(f"{title}: {report['verdict']}", flush=True)
    for finding in report["findings"]:
        print(f"  {finding['check']}, {accept_page.place_of(finding)}: {finding['message']}")
    for check in report["checks"].values():
        print(*(f"  {doubt}\n" for doubt in check["doubts"]), sep="", end="")


def faults(options):
    for fault, *flags in (
        ("slow", "--checks=devices"),
        ("flaky-bit", "--checks=same-answer"),
        ("mid-soak", "--checks=soak"),
    ):
        show(fault, accept(options, fault, *flags))


def sound(options):
    verdicts = Counter()
    for run in range(options.runs):
        report = accept(options, "none")
        show(f"run {run + 1}", report)
        verdicts[report["verdict"]] += 1
    print(dict(verdicts))


def estimate(options):
    job = ["--config=demo", "--num-epochs=2", "--accuracy-threshold=none", "--num-classes=10"]
    job += [f"--engine={options.engine}", "--json"]
    with tempfile.TemporaryDirectory() as folder:
        short = ("--checks=scaling", f"--minutes={options.minutes}")
        done = rn50("accept", *job, *short, f"--output-dir={folder}/accept", ranks=2)
        expected = 60 * json.loads(done.stdout)["estimate"]["minutes"]
        done = rn50("train", *job, f"--output-dir={folder}/run", ranks=2)
        seconds = json.loads(done.stdout)["seconds"]
    print(f"estimated {expected:.1f} s, took {seconds:.1f} s: {expected / seconds - 1:+.1%}")


def cluster_of(hosts, ranks_a_host):
    """As rank 0 of such a job knows it."""
    cluster = Cluster()
    cluster.hosts = hosts
    cluster.host_indices = np.repeat(np.arange(len(hosts)), ranks_a_host)
    cluster.size = len(cluster.host_indices)
    return cluster


def simulated_report(hosts, slow_ranks):
    """Through the code with which rank 0 judges real timings."""
    cluster = cluster_of(hosts, 8)
    random = np.random.default_rng(0)
    speeds = random.normal(1, 0.008, (cluster.size, 1))
    speeds[slow_ranks] = 0.88

    def timed(levels, standards):
        def measure():
            return levels * random.normal(1, 0.005, (len(levels), 12))

        return judging.time_until_clear(measure, standards, cluster)

    found = {name: results.Result(name) for name in suite.CHECKS}
    properties = {"versions": {f"package{n}": "1" for n in range(20)}, "device_summary": "8 x H100"}
    ranks = [Findings(properties | {"host": cluster.host_of(r)}) for r in range(cluster.size)]
    found["health"] = judge_health(ranks, cluster)
    found["storage"] = results.Result.not_run("storage", "it is not simulated")
    found["scaling"] = results.Result.not_run("scaling", "it is not simulated")
    answers = [same_answer.Answer("H100", b"0", b"0")] * cluster.size
    found["same answer"] = same_answer.judge_answers(answers, cluster)

    for key, levels in (
        ("images_per_second", 7000 * speeds),
        ("matmul_tflops", np.full_like(speeds, 700)),
        ("copy_gigabytes_per_second", np.full_like(speeds, 3000)),
    ):
        devices.record(found["devices"], key, *timed(levels, [judging.peers(0.05)]), cluster)

    pairs = [pair for each_round in links.pairings(len(hosts)) for pair in each_round]
    timing = timed(np.full((len(pairs), 1), 360.0), [judging.peers(links.TOLERANCE)])
    links.record(found["links"], "between_hosts", pairs, *timing, hosts)

    rates = 7000 * speeds * random.normal(1, 0.005, (cluster.size, 48))
    _, judgements = timed(7000 * speeds, soak.standards(rates[:, :12]))
    soak.record_drift(
        found["soak"], np.arange(48) * 5.0, rates, judgements, set(slow_ranks), cluster
    )
    telemetry = [random.normal(level, level / 100, rates.shape) for level in (1755, 680, 70, 0)]
    soak.record_telemetry(found["soak"], telemetry, cluster)

    every = list(found.values())
    estimate = {"minutes": 0.2, "five_runs_minutes": 2, "epochs": 77, "train_samples": 1_281_167}
    return {
        "verdict": results.verdict(every),
        "findings": results.all_findings(every),
        "estimate": estimate | {"is_bound_by_decoding": False, "is_the_benchmark": True},
        "nearest_published": asdict(published.compare("H100", cluster.size, 0.2)),
        "date": "simulated",
        "system": {"number_of_nodes": str(len(hosts))},
        "workload": {},
        "checks": {result.name: result.as_dict() for result in every},
    }


def scale(options):
    started = time.process_time()
    report = simulated_report([f"node{n}" for n in range(448)], slow_ranks=[3, 2000])
    page = accept_page.render(report)
    print(f"{time.process_time() - started:.1f} s of CPU, and a page of {len(page) / 1e6:.2f} MB")
    show("3,584 ranks", report)
    options.page.write_text(page)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (faults, sound, estimate, scale)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("--engine", default="torch")
    parser.add_argument("--minutes", type=float, default=0.3)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--whole", action="store_true", help="ResNet-50, not the tests' network")
    parser.add_argument("--page", type=Path, default=Path("simulated.html"))
    arguments = parser.parse_args()
    studies[arguments.study](arguments)
