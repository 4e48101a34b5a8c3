"""What a check gives, and the verdict over all of them. The keys are accept.json's."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..distributed.cluster import Cluster

PASS, FAIL, INCONCLUSIVE, NOT_RUN = "pass", "fail", "inconclusive", "not run"


@dataclass(frozen=True)
class Finding:
    check: str
    rank: int | None  # None where it is about a host or a link
    host: str
    message: str


@dataclass
class Result:
    name: str
    summary: str = ""
    has_run: bool = True
    findings: list[Finding] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # what was too noisy to judge
    figures: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def not_run(cls, name: str, reason: str) -> "Result":
        return cls(name, reason, has_run=False)

    @property
    def outcome(self) -> str:
        return verdict([self]) if self.has_run else NOT_RUN

    def name_rank(self, cluster: Cluster, rank: int, message: str) -> None:
        self.findings.append(Finding(self.name, int(rank), cluster.host_of(rank), message))

    def name_host(self, host: str, message: str) -> None:
        self.findings.append(Finding(self.name, None, host, message))

    def as_dict(self) -> dict[str, Any]:
        return {
            "outcome": self.outcome,
            "summary": self.summary,
            "doubts": self.doubts,
            "figures": self.figures,
        }


def verdict(results: list[Result]) -> str:
    if any(result.findings for result in results):
        return FAIL
    is_unclear = any(result.doubts for result in results)
    return INCONCLUSIVE if is_unclear or not any(r.has_run for r in results) else PASS


def all_findings(results: list[Result]) -> list[dict[str, Any]]:
    return [asdict(finding) for result in results for finding in result.findings]
