#!/usr/bin/env bash
# Sets up if need be, then trains on the embedded sample on 2 ranks. Takes any flag of `rn50 train`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
case " $* " in
  *" --engine torch "* | *" --engine=torch "*) engine=torch ;;
  *) engine=mxnet ;;
esac
part=$engine
# Keep a GPU build of MXNet if that is what is installed.
[ "$engine" = mxnet ] && [ -e "${RN50_VENV:-$root/.venv}/.rn50-mxnet-cu112" ] && part=mxnet-cu112
"$root/scripts/setup.sh" "$part"
# shellcheck source=scripts/environment.sh
. "$root/scripts/environment.sh"
exec mpirun -n "${RANKS:-2}" rn50 train --config demo --engine "$engine" --device cpu "$@"
