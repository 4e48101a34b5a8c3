#!/usr/bin/env bash
# Checks every GPU here in under 9 minutes: rn50's rate, its values, a short training, and stock
# PyTorch beside it. All that it prints also goes into one file, $REPORT.
# Usage: scripts/gpu_check.sh [--engine mxnet] [--device cpu] [--batch-size N] [--image-shape N]
# STAGES=name:seconds... picks the stages; `profile` and `autotuned` are not among the default ones.
# It uses .venv if there is one, else python3, and installs only the wheels in $WHEELS, if set.
set -euo pipefail
report=$(realpath -m -- "${REPORT:-gpu_check-$(date +%Y%m%d-%H%M%S).txt}")
cd "$(dirname "$0")/.."
. scripts/environment.sh
export PYTHONUNBUFFERED=1
if [ -n "${WHEELS:-}" ]; then
  python3 -m pip install --quiet --no-index --no-deps --target build/wheels "$WHEELS"/*.whl
  export PYTHONPATH=$PWD/build/wheels${PYTHONPATH:+:$PYTHONPATH}
fi
say() { echo "$*" | tee -a "$report"; }

python3 -m benchmarks.gpu_check machine "$@" >>"$report"
ranks=${RANKS:-$(python3 -m benchmarks.gpu_check ranks "$@")}
failed=0
for stage in ${STAGES:-rate:150 values:100 training:80 stock:185}; do
  name=${stage%:*} launcher=() started=$SECONDS
  case $name in
    rate | values | training) [ "$ranks" = 1 ] || launcher=(mpirun -n "$ranks") ;;
  esac
  say "== $name"
  if timeout --kill-after 5 "${stage#*:}" "${launcher[@]}" \
    python3 -m benchmarks.gpu_check "$name" "$@" 2>&1 </dev/null | tee -a "$report"; then
    say "Passed: $name, in $((SECONDS - started)) s"
  else
    say "FAILED: $name, after $((SECONDS - started)) s of the ${stage#*:} allowed"
    failed=1
  fi
done
echo "The report is in $report"
exit $failed
