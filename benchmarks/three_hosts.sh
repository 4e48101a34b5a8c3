#!/usr/bin/env bash
# `rn50 accept` on three hosts: with one slow link, and then with one slow host.
set -euo pipefail
. "$(dirname "$0")/hosts.sh"
make_hosts 3

accept() {
  echo "== $1"
  on_hosts python -m tests.faulty_cluster none accept --checks links --device cpu --image-shape 32 \
    --batch-size 8 --minutes 0.5 --output-dir "$work/$RANDOM" "${@:2}" || true
}
limit() { in_host "$1" tc class replace dev link0 parent 1: classid "1:$2" htb rate "$3" quantum 60000; }

# Every link runs at 1 Gbit/s, with a class of its own for each peer.
for host in 1 2 3; do
  in_host $host tc qdisc add dev link0 root handle 1: htb
  for peer in 1 2 3; do
    limit $host $peer 1gbit
    in_host $host tc filter add dev link0 parent 1: u32 match ip dst "10.50.0.$peer" flowid "1:$peer"
  done
done

limit 2 3 400mbit
accept "the link from the second host to the third is slow" "$@"
limit 2 1 400mbit
accept "the second host is slow" "$@"
