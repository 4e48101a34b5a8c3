#!/usr/bin/env bash
# A whole submission in small: five demo runs, their score, a package, the official checkers and a
# report. Flags go to `rn50 train`.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
LOGDIR=$(realpath -m -- "${LOGDIR:-results}")
DATESTAMP=${DATESTAMP:-$(date +%Y%m%d-%H%M%S)}
# shellcheck source=scripts/demo_setup.sh
. "$scripts/demo_setup.sh"
series=$LOGDIR/$DATESTAMP
# A run that misses its target is for the score to judge. A demo leaves the host's caches alone.
LOGDIR=$LOGDIR DATESTAMP=$DATESTAMP RANKS=${RANKS:-2} CLEAR_CACHES=${CLEAR_CACHES:-0} \
  "$scripts/run_with_mpirun.sh" --config demo --engine "$engine" --device cpu "$@" || [ $? -eq 3 ]
rn50 report "$series" --output "$series/report.html"
rn50 submit "$series" --output-dir "$series/submission"
