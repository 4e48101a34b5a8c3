#!/usr/bin/env bash
# Installs both engines, then lints, type-checks and tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# Bytecode is kept as modules are imported: pip would compile 15,000 files, most of them unused.
unset PYTHONDONTWRITEBYTECODE
PIP_COMPILE=false scripts/setup.sh mxnet torch test
. scripts/environment.sh
ruff check .
ruff format --check --quiet .
lint-imports --no-cache --no-logo
mypy
# A file stays on one worker, as its tests share runs.
pytest --numprocesses 2 --dist loadfile "$@"
