#!/usr/bin/env bash
# Installs both engines, then lints, type-checks and tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh mxnet torch test
. scripts/environment.sh
ruff check .
ruff format --check --quiet .
lint-imports --no-cache --no-logo
mypy
# Hundreds of processes import these, and PYTHONDONTWRITEBYTECODE would have each compile them.
python -m compileall -q common tests benchmarks
# A file stays on one worker, as its tests share runs.
pytest --numprocesses 2 --dist loadfile "$@"
