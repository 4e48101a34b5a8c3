"""Every device takes the same seeded steps twice, with deterministic kernels, and must agree to the
bit. That finds silent corruption, which no timing shows."""

import hashlib
from collections import Counter, defaultdict
from typing import NamedTuple

from ..distributed.cluster import Cluster
from ..distributed.versions import versions
from ..engines.protocol import Engine, Work
from ..model.resnet import State
from .results import Result
from .session import Session
from .timing import synthetic_step

_STEPS = 2
_REMEDY = "run NVIDIA's field diagnostic on it, and do not train on it meanwhile"


class Answer(NamedTuple):
    kind: str  # only devices of one kind compute alike
    first: bytes
    repeat: bytes


def check_same_answer(session: Session) -> Result:
    """Collective."""
    engine = session.start_engine(Cluster(), autotunes=False)
    step = synthetic_step(engine, session.settings, session.context.batching)
    start = engine.state()
    placement = session.context.placement
    threads = placement.threads if placement.gpu is None else 0
    kind = hashlib.sha256(repr((placement.device_name, threads, versions())).encode()).hexdigest()

    digests = [_digest(session, engine, start, step) for _ in range(2)]
    answers = session.cluster.gather(Answer(kind[:16], *digests))
    return judge_answers(answers, session.cluster)


def judge_answers(answers: list[Answer], cluster: Cluster) -> Result:
    result = Result("same answer")
    steady = defaultdict(list)
    for rank, answer in enumerate(answers):
        if answer.first == answer.repeat:
            steady[answer.kind].append(rank)
        else:
            result.name_rank(cluster, rank, f"it does not repeat its own result; {_REMEDY}")

    for ranks in steady.values():
        (usual, votes), *others = Counter(answers[rank].first for rank in ranks).most_common()
        odd = [rank for rank in ranks if answers[rank].first != usual]
        if others and others[0][1] == votes:
            names = f"{cluster.name(ranks[0])} and {cluster.name(odd[0])}"
            message = f"{names} give different results; run on more ranks to see which is wrong"
            result.name_host(cluster.host_of(odd[0]), message)
            continue
        for rank in odd:
            message = f"its result differs from that of {votes:,} like devices; {_REMEDY}"
            result.name_rank(cluster, rank, message)

    distinct = len({digest for answer in answers for digest in answer[1:]})
    result.summary = f"{len(answers):,} device(s) gave {distinct:,} result(s) in two tries"
    return result


def _digest(session: Session, engine: Engine, start: State, step: Work) -> bytes:
    engine.load_state(start)
    for _ in range(_STEPS):
        step()
        session.watchdog.heartbeat("the seeded steps")

    digest = hashlib.sha256()
    for value in engine.state().values():
        digest.update(value.data)
    return digest.digest()[:16]
