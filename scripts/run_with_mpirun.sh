#!/usr/bin/env bash
# NEXP runs under mpirun, on this node or on those in HOSTS. Flags go to `rn50 train`.
set -euo pipefail
# shellcheck source=scripts/series.sh
. "$(dirname "$0")/series.sh"
# shellcheck source=scripts/environment.sh
. "$scripts/environment.sh"

on_each_node() {
  IFS=', ' read -ra nodes <<<"${HOSTS:-}"
  if [ ${#nodes[@]} -eq 0 ]; then
    "$@"
  else
    mpirun -n ${#nodes[@]} --host "$(IFS=,; echo "${nodes[*]}")" "$@"
  fi
}

run_once() { "$scripts/run_and_time.sh" --output-dir="$LOGDIR/$1" "${@:2}"; }

run_series "$@"
