"""Builds the tree of a submission from five runs."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..distributed.cluster import Cluster
from ..errors import InputError
from ..files import writing
from ..run_dir import CONFIG
from ..settings.presets import PRESETS
from ..settings.schema import SubmitSettings
from . import system
from .reader import Log

_PACKAGE = Path(__file__).parent.parent
_LONGEST_NAME = 100
# The log and the system file must word the same fact differently.
_AVAILABILITY = {
    "onprem": "Available on-premise",
    "cloud": "Available cloud",
    "preview": "Preview",
    "research": "Research, Development, or Internal (RDI)",
}
_NAMED_BY_THE_CHECKER = (
    *("submitter", "system_name", "host_processor_model_name", "host_processor_core_count"),
    *("accelerator_model_name", "accelerators_per_node", "framework"),
)


@dataclass(frozen=True)
class Package:
    root: Path  # holds the organisation's folder
    org: str
    system: str
    notes: list[str]

    @property
    def results(self) -> Path:
        """From the root."""
        return Path(self.org, "results", self.system, "resnet")


def build(logs: tuple[Log, ...], root: Path, settings: SubmitSettings) -> Package:
    first = next((log for log in logs if not log.failure), logs[0])
    description, notes = _describe(first, settings)
    package = Package(
        root, folder_name(description["submitter"]), folder_name(description["system_name"]), notes
    )
    org = root / package.org
    results = root / package.results
    system_file = org / "systems" / f"{package.system}.json"
    code = org / "benchmarks" / "resnet" / "implementations" / package.system
    if taken := next((path for path in (results, system_file, code) if path.exists()), None):
        raise InputError(f"{taken} exists already; give another folder or --system")

    with writing(root):
        for folder in (results, system_file.parent):
            folder.mkdir(parents=True, exist_ok=True)
        system_file.write_text(json.dumps(description, indent=4) + "\n")
        for index, log in enumerate(logs):
            shutil.copyfile(log.path, results / f"result_{index}.txt")
        if config := system.beside(first, CONFIG):
            _copy_code(code, config)
        else:
            notes.append("rn50 did not write these logs, so the package holds no code.")

    if unknown := sum(value == "" for value in description.values()):
        notes.append(f"{unknown} fields of {system_file} are empty; fill in those that apply.")
    if warm := sum(log.value("cache_clear") is not True for log in logs):
        notes.append(f"{warm} run(s) began without dropping the caches, which the rules ask for.")
    return package


def folder_name(name: str) -> str:
    """The checkers treat paths as patterns, and a name must not climb out of the tree."""
    return re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME].strip("._-") or "unnamed"


def _describe(log: Log, settings: SubmitSettings) -> tuple[dict[str, Any], list[str]]:
    notes = []
    recorded = system.recorded_file(log)
    description = system.read_file(recorded) if recorded else system.describe(Cluster(), None)
    if settings.system_file:
        description |= system.read_file(settings.system_file)
    elif not recorded:
        notes.append("The runs came with no system description, so it describes this machine.")

    status = str(description.get("status") or log.value("submission_status"))
    names = {
        "submitter": settings.org or description.get("submitter") or log.value("submission_org"),
        "division": log.value("submission_division"),
        "status": _AVAILABILITY.get(status, status),
        "system_name": settings.system
        or description.get("system_name")
        or log.value("submission_platform"),
    }
    description = names | description | names
    as_text = {
        name: str(description[name]) for name in _NAMED_BY_THE_CHECKER if name in description
    }
    return description | as_text, notes


def _copy_code(folder: Path, config: Path) -> None:
    left_out = shutil.ignore_patterns("__pycache__", "sample", "configs")
    shutil.copytree(_PACKAGE, folder / "rn50", ignore=left_out)
    shutil.copytree(PRESETS, folder / "rn50" / "configs", ignore=left_out)
    lines = config.read_text().splitlines(keepends=True)
    (folder / CONFIG).write_text("".join(x for x in lines if not x.startswith("seed = ")))
    (folder / "README.md").write_text(
        "# ResNet-50 with rn50\n\nThe system file lists the versions to install. For one run, with "
        f"the data at the paths in `{CONFIG}`:\n\n"
        f"    mpirun -n RANKS python -m rn50 train --config {CONFIG} --bind\n"
    )
