#!/usr/bin/env bash
# Prints the CUDA that PyTorch must be built for on this machine: 12 or 13.
# CUDA 13 needs driver 580, and has no code for GPUs before sm_75.
oldest() { nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null | grep '^[0-9]' | sort -V | head -n 1; }
driver=$(oldest driver_version)
capability=$(oldest compute_cap)
: "${driver:=580}" "${capability:=7.5}"
if [ "${driver%%.*}" -lt 580 ] || [ "${capability/./}" -lt 75 ]; then echo 12; else echo 13; fi
