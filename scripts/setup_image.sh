#!/usr/bin/env bash
# The Dockerfile's one step: the system's packages, then scripts/setup.sh with these arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
apt-get update -qq
# A base without our Python needs pip, which brings uv, which fetches it.
PYTHON=python$(cat .python-version)
export PYTHON
command -v "$PYTHON" >/dev/null || pip=(python3-pip)
# Horovod and Triton compile. MXNet's wheel links Fortran's runtime. Without the InfiniBand
# libraries, NCCL falls back to sockets in silence.
DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
  ca-certificates g++ libgomp1 libquadmath0 "${pip[@]}" \
  ibverbs-providers libibverbs1 librdmacm1
rm -rf /var/lib/apt/lists/*

# Building Horovod imports MXNet, which links the driver, and a build has none.
stub=/usr/local/cuda/lib64/stubs/libcuda.so stubs=$(mktemp -d)
[ ! -e $stub ] || ln -s $stub "$stubs/libcuda.so.1"
# A Python that uv fetches must be readable by whichever user runs the container.
LD_LIBRARY_PATH=$stubs${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} UV_PYTHON_INSTALL_DIR=/opt/python \
  PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 scripts/setup.sh "$@"
rm -r "$stubs"
.venv/bin/python scripts/check_libraries.py
