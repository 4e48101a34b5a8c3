#!/usr/bin/env bash
# NEXP runs under mpirun, on this node or on those in HOSTS. Flags go to `rn50 train`.
set -euo pipefail
# shellcheck source=scripts/series.sh
. "$(dirname "$0")/series.sh"
series --launcher mpirun "$@"
