#!/usr/bin/env bash
# NEXP runs on this node, each in a fresh container of the image CONT. Flags go to `rn50 train`.
# GPUS is what `docker run --gpus` takes, or none; DOCKER is the program.
set -euo pipefail
# shellcheck source=scripts/series.sh
. "$(dirname "$0")/series.sh"
series --launcher docker "$@"
