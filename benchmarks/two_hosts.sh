#!/usr/bin/env bash
# Trains on two hosts, and then with each of a new cluster's usual faults, which must end the job.
# Usage: benchmarks/two_hosts.sh [flags of rn50 train]
set -euo pipefail
. "$(dirname "$0")/hosts.sh"
make_hosts 2
timeout=8 runs=0 failed=0
flags=(train --config demo --data-train sample:val --device cpu --image-shape 16 --threads 1
  --fused false --accuracy-threshold none --timeout-seconds "$timeout" --num-epochs 99 "$@")

# expect_end TITLE COMMAND...: the job fails, and leaves no process behind.
expect_end() {
  echo "== $1"
  SECONDS=0 runs=$((runs + 1))
  "${@:2}" --output-dir "$work/run$runs" && status=0 || status=$?
  while [ -n "$(left_running)" ] && [ $SECONDS -lt 60 ]; do sleep 0.5; done
  echo "status $status after $SECONDS s, with $(left_running | wc -l) process(es) left"
  [ "$status" != 0 ] && [ -z "$(left_running)" ] || failed=1
}

on_hosts python -m common "${flags[@]}" --num-epochs 1 --output-dir "$work/whole"

expect_end "a rank frozen before MPI" on_hosts \
  sh -c '[ "$PMI_RANK" = 0 ] || kill -STOP $$; exec "$@"' sh python -m common "${flags[@]}"

# An interface that each host has, but that leads nowhere.
for number in 1 2; do
  in_host $number ip link add dead0 type veth peer name dead1
  in_host $number ip address add "10.6$number.0.1/24" dev dead0
  in_host $number ip link set dead0 up
  in_host $number ip link set dead1 up
done
sleep 1
INTERFACE=dead0 expect_end "MPI on a wrong interface" on_hosts python -m common "${flags[@]}"
[[ " $* " != *torch* ]] ||
  expect_end "Gloo on a wrong interface" on_hosts env GLOO_SOCKET_IFNAME=dead0 python -m common "${flags[@]}"

# The launcher's own port stays open.
export MPIR_CVAR_CH3_PORT_RANGE=20000:20010 MPIEXEC_PORT_RANGE=20000:20010
in_host 2 ip rule add ipproto tcp dport 32768-60999 blackhole
expect_end "blocked ports" on_hosts python -m common "${flags[@]}"
in_host 2 ip rule del ipproto tcp dport 32768-60999 blackhole

cut_link() {
  until grep -qs '"step"' "$work/run$1/metrics.jsonl"; do sleep 0.2; done
  in_host 2 ip link set link0 down
}
cut_link $((runs + 1)) &
expect_end "the link cut during training" on_hosts python -m common "${flags[@]}"
exit $failed
