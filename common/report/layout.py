"""What both pages share: verdict first, then the system, date and versions, then charts."""

from pathlib import Path
from typing import Any

import jinja2

GENERATOR = '<meta name="generator" content="rn50">'
_LONGEST_VALUE = 200


def fill(template: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(template).render(**values)


def system_facts(machine: dict[str, Any], date: str, platform: Any = None) -> dict[str, str]:
    """`machine` is a system file's content, which may be empty or another person's."""
    gpus = machine.get("accelerators_per_node", "0")
    software = machine.get("other_software_stack")
    if isinstance(software, dict):
        software = ", ".join(f"{name} {shown(version)}" for name, version in software.items())
    facts = {
        "Name": platform,
        "Nodes": machine.get("number_of_nodes"),
        "GPUs a node": gpus != "0" and f"{gpus} x {machine.get('accelerator_model_name')}",
        "Processor": machine.get("host_processor_model_name"),
        "Memory": machine.get("host_memory_capacity"),
        "Date": date,
        "Operating system": machine.get("operating_system"),
        "Step": machine.get("sw_notes"),
        "Versions": software,
    }
    return {name: str(value)[: 10 * _LONGEST_VALUE] for name, value in facts.items() if value}


def shown(value: Any) -> str:
    return "" if value is None else str(value)[:_LONGEST_VALUE]
