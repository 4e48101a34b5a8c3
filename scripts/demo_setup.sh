# shellcheck shell=bash
# Sourced by the demos: sets `engine` from their flags, installs it and enters the environment.
scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
case " $* " in
  *" --engine torch "* | *" --engine=torch "*) engine=torch ;;
  *) engine=mxnet ;;
esac
part=$engine
# Keep a GPU build of MXNet if that is what is installed.
[ "$engine" = mxnet ] && [ -e "${RN50_VENV:-$scripts/../.venv}/.rn50-mxnet-cu112" ] && part=mxnet-cu112
"$scripts/setup.sh" "$part"
# shellcheck source=scripts/environment.sh
. "$scripts/environment.sh"
