# shellcheck shell=bash
# Sourced by the launchers. `series FLAGS...` is `rn50 series`, on a host that may have no .venv.
scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=scripts/environment.sh
. "$scripts/environment.sh"

series() {
  exec python3 -c 'import sys
sys.path[0] = sys.argv[1]
from common.launchers.series import main
sys.exit(main(sys.argv[2:]))' "${scripts%/*}" "$@"
}
