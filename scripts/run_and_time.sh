#!/usr/bin/env bash
# One run, from the variables of a sourced config_*.sh. Flags of `rn50 train` go on top.
# It starts mpirun, unless srun or mpirun started it. --dry-run shows what would run.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=scripts/environment.sh
. "$root/scripts/environment.sh"
# With -P, a folder named common in the working folder, such as NVIDIA's, cannot stand in for ours.
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec python3 -P -m common.launch "$@"
