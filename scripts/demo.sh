#!/usr/bin/env bash
# Sets up if need be, then trains on the embedded sample on 2 ranks. Takes any flag of `rn50 train`.
set -euo pipefail
# shellcheck source=scripts/demo_setup.sh
. "$(dirname "$0")/demo_setup.sh"
exec mpirun -n "${RANKS:-2}" rn50 train --config demo --engine "$engine" --device cpu "$@"
