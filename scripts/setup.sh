#!/usr/bin/env bash
# Installs rn50 into .venv: scripts/setup.sh [mxnet | mxnet-cu112] [torch] [test]
# With no argument it installs mxnet and torch. PYTHON picks the interpreter, RN50_VENV the folder,
# and TORCH_CUDA (12 or 13) the build of PyTorch, which otherwise suits this machine's GPUs.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${RN50_VENV:-$PWD/.venv}
[ $# -gt 0 ] || set -- mxnet torch

fail() { echo "setup: $*" >&2; exit 1; }
install() { "$venv/bin/python" -m pip install -qq --constraint "$venv/constraints.txt" "$@"; }
suits() { "$1" -c "import sys; sys.exit(not (3, 12) <= sys.version_info[:2] <= (${newest/./, }))" 2>/dev/null; }

newest=$(cat .python-version) # DALI's image decoder has no build for a later one
for part in "$@"; do
  case $part in
    mxnet-cu112) newest=3.13 ;; # the last that DALI for CUDA 11 has a build for
    mxnet | torch | test) ;;
    *) fail "unknown part '$part'; choose from mxnet, mxnet-cu112, torch and test" ;;
  esac
done

create_venv() {
  for python in ${PYTHON:-python$newest python3}; do
    if suits "$python" && "$python" -m venv "$venv"; then return; fi
  done
  echo "setup: found no suitable Python, so uv will fetch $newest" >&2
  local tools
  tools=$(mktemp -d)
  { command -v uv >/dev/null || python3 -m pip install --quiet --target "$tools" uv; } &&
    PATH=$PATH:$tools/bin uv venv --quiet --seed --allow-existing --python "$newest" "$venv" && fetched=1
  rm -rf "$tools"
  [ -n "${fetched:-}" ] ||
    fail "could not get Python $newest. Install it with its venv module, and set PYTHON to it"
}

install_mxnet() {
  install --no-deps "$1"
  python scripts/adapt_mxnet.py
  install "$1" # now for what it depends on
}

build_horovod() {
  command -v "${CXX:-c++}" >/dev/null || fail "Horovod needs a C++ compiler; install g++"
  echo "setup: compiling Horovod, which takes a few minutes" >&2
  install cmake ninja setuptools wheel
  # Verbose mode passes an argument that only make accepts.
  printf '[global]\nverbose = 0\n' >"$venv/quiet.cfg"
  [ "$1" = mxnet ] || export HOROVOD_GPU_OPERATIONS=${HOROVOD_GPU_OPERATIONS:-NCCL}
  # Without --no-cache-dir, pip reuses a wheel that was built for another framework or MPI.
  DIST_EXTRA_CONFIG=$venv/quiet.cfg CMAKE_GENERATOR=Ninja CMAKE_POLICY_VERSION_MINIMUM=3.5 \
    HOROVOD_WITH_MXNET=1 HOROVOD_WITH_MPI=1 \
    HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_GLOO=1 \
    install --no-cache-dir --no-build-isolation horovod
}

[ -x "$venv/bin/pip" ] || create_venv
suits "$venv/bin/python" ||
  fail "$venv needs a Python from 3.12 to $newest; remove that folder and run this again"
export PATH=$venv/bin:$PATH

# A build that was asked for stays, so that a machine with no GPU can install for those with one.
[ -z "${TORCH_CUDA:-}" ] || echo "$TORCH_CUDA" >"$venv/torch-cuda"
case $(cat "$venv/torch-cuda" 2>/dev/null || scripts/torch_cuda.sh) in
  12) grep -Ev '^(torch|torchvision|triton)==' constraints.txt | cat - constraints-cuda12.txt ;;
  13) cat constraints.txt ;;
  *) rm "$venv/torch-cuda" && fail "TORCH_CUDA must be 12 or 13" ;;
esac >"$venv/constraints.txt"

wanted=$(cat pyproject.toml "$venv/constraints.txt" | cksum)
for part in "$@"; do
  stamp=$venv/.rn50-$part
  [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || continue
  echo "setup: installing $part into $venv" >&2
  case $part in
    mxnet*) # Both builds of MXNet own one folder, as do DALI's, and Horovod is compiled for one.
      "$venv/bin/python" -m pip uninstall -qq --yes horovod mxnet mxnet-cu112 \
        nvidia-dali-cuda110 nvidia-dali-cuda120
      rm -f "$venv"/.rn50-mxnet*
      ;;
  esac
  # A cluster's own MPI wins.
  command -v mpirun >/dev/null && mpi="" || mpi=,mpich
  [ "$part" = mxnet-cu112 ] || [ -e "$venv/.rn50-mxnet-cu112" ] && dali="dali-cu11" || dali=dali
  [[ $part == mxnet* ]] && extra="" || extra=$part,
  install --editable ".[$extra$dali,onnx$mpi]"
  case $part in
    mxnet*)
      install_mxnet "$part"
      command -v mpicc >/dev/null ||
        fail "$(command -v mpirun) has no mpicc beside it; install that MPI's development package"
      build_horovod "$part"
      ;;
  esac
  echo "$wanted" >"$stamp"
done
