# shellcheck shell=bash
# Sourced by the launchers. Each defines `on_each_node COMMAND` and `run_once FOLDER FLAGS...`,
# then calls `run_series FLAGS...` for NEXP runs, each with a seed, a folder and a log of its own.
scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
LOGDIR=$(realpath -m -- "${LOGDIR:-results}")
DATESTAMP=${DATESTAMP:-$(date +%Y%m%d-%H%M%S)}

fail() { echo "rn50: error: $*" >&2; exit 2; }

run_series() {
  local runs=${NEXP:-5} first_seed=${SEED:-} series=$LOGDIR/$DATESTAMP run status worst=0
  # Bash would run what it finds inside arithmetic.
  [[ $runs =~ ^[1-9][0-9]{0,3}$ ]] || fail "NEXP must be from 1 to 9999, not '$runs'"
  [[ $first_seed =~ ^(0|[1-9][0-9]{0,17})?$ ]] || fail "SEED must be a whole number"
  export RN50_CACHES_DROPPED=
  if [[ " $* " == *" --dry-run "* ]]; then
    run_once "$DATESTAMP/run_1" "$@"
    return
  fi
  [ ! -e "$series/run_1.log" ] || fail "$series already holds runs; set another DATESTAMP"
  mkdir -p -- "$series" || fail "cannot write into $LOGDIR"
  for run in $(seq "$runs"); do
    echo "Run $run of $runs, into $series/run_$run"
    [ -z "$first_seed" ] || export SEED=$((first_seed + run - 1)) # else each run draws its own
    if [ "${CLEAR_CACHES:-1}" != 0 ]; then
      RN50_CACHES_DROPPED=$(on_each_node "$scripts/drop_caches.sh") || RN50_CACHES_DROPPED=
    fi
    status=0
    run_once "$DATESTAMP/run_$run" "$@" 2>&1 | tee --ignore-interrupts "$series/run_$run.log" ||
      status=$?
    case $status in
      0) ;;
      2 | 75 | 12[5-7] | 130) return "$status" ;; # bad settings, a signal, or no way to start
      *) worst=$status ;;                         # one failed run still leaves a score
    esac
  done
  return "$worst"
}
