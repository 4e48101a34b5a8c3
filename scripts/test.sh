#!/usr/bin/env bash
# Installs both engines, then lints, type-checks and tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh mxnet torch test
. scripts/environment.sh
ruff check .
ruff format --check --quiet .
lint-imports --no-cache
mypy
pytest "$@"
