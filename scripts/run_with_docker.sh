#!/usr/bin/env bash
# NEXP runs on this node, each in a fresh container of the image CONT. Flags go to `rn50 train`.
# GPUS is what `docker run --gpus` takes, or none; DOCKER is the program.
set -euo pipefail
# shellcheck source=scripts/series.sh
. "$(dirname "$0")/series.sh"
[ -n "${CONT:-}" ] || fail "set CONT to an image made by: docker build --target torch -t rn50 ."
[ -z "${DATADIR:-}" ] || [ -d "$DATADIR" ] || fail "DATADIR is not a folder: $DATADIR"

# What a config_*.sh exports, and our own. The rest of the environment stays on the host.
passed='^(BATCHSIZE|BN_GROUP|KVSTORE|LABELSMOOTHING|LARSETA|LR|LRSCHED|MOM|NETWORK|NODALI|OPTIMIZER'
passed+='|PROFILE|RANKS|SEED|SYNTH_DATA|WD|NUM(EPOCHS|EXAMPLES|VALEXAMPLES)|RN50_CACHES_DROPPED'
passed+='|WARMUP_EPOCHS|INPUT_BATCH_MULTIPLIER|E2E_CUDA_GRAPHS|USE_NVSHMEM|SUSTAINED_TRAINING_TIME'
passed+='|[A-Z0-9]*(NGPU|NNODES)|(DALI_|DGX|EVAL_|HOROVOD_|MLPERF_|MXNET_|NCCL_|NHWC_).*)$'

# In --mount, a path with a comma or a quote needs the quoting of CSV.
bind() { printf -- '--mount=type=bind,"source=%s",target=%s' "${1//\"/\"\"}" "$2"; }

on_each_node() { "$@"; }

run_once() {
  mkdir -p -- "$LOGDIR"
  local options=(--rm --init --uts=host --ipc=host --ulimit=memlock=-1 --user="$(id -u):$(id -g)"
    --env=HOME=/tmp --env=USER=rn50 "$(bind "$LOGDIR" /results)")
  [ "${GPUS:-all}" = none ] || options+=(--gpus "${GPUS:-all}")
  [ -z "${DATADIR:-}" ] ||
    options+=("$(bind "$(realpath -- "$DATADIR")" /data,readonly)" --env=DATADIR=/data)
  for name in $(compgen -e | grep -E "$passed"); do options+=(--env="$name"); done
  "${DOCKER:-docker}" run "${options[@]}" -- "$CONT" \
    /opt/rn50/scripts/run_and_time.sh --output-dir="/results/$1" "${@:2}"
}

run_series "$@"
