#!/usr/bin/env bash
# Checks one GPU in under 8 minutes: against the CPU, a short training, then images/s beside stock
# PyTorch. Its max-autotune mode comes last, and may take 20 more. STAGES=name:seconds... picks.
# Usage: scripts/gpu_check.sh [--engine mxnet] [--device cpu] [--batch-size N] [--image-shape N]
# It uses .venv if there is one, else python3, and installs only the wheels in $WHEELS, if set.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/environment.sh
if [ -n "${WHEELS:-}" ]; then
  python3 -m pip install --quiet --no-index --no-deps --target build/wheels "$WHEELS"/*.whl
  export PYTHONPATH=$PWD/build/wheels${PYTHONPATH:+:$PYTHONPATH}
fi
failed=0
for stage in ${STAGES:-agreement:70 training:110 speed:290 autotuned:1200}; do
  echo "== ${stage%:*}"
  timeout --kill-after 5 "${stage#*:}" python3 -m benchmarks.gpu_check "${stage%:*}" "$@" ||
    { echo "FAILED: ${stage%:*}"; failed=1; }
done
exit $failed
