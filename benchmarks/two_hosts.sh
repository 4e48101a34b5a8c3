#!/usr/bin/env bash
# Trains on two network namespaces, then again with their link cut midway. Needs root and MPICH.
# Usage: benchmarks/two_hosts.sh [flags of rn50 train]
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/environment.sh
work=$(mktemp -d)
one=10.50.0.1 two=10.50.0.2
trap 'for host in $one $two; do ip netns pids "rn50-$host" | xargs -r kill -9; ip netns del "rn50-$host"; done; rm -rf "$work"' EXIT

for host in $one $two; do ip netns add "rn50-$host"; done
ip link add link0 netns "rn50-$one" type veth peer name link0 netns "rn50-$two"
for host in $one $two; do
  ip -n "rn50-$host" address add "$host/24" dev link0
  ip -n "rn50-$host" link set link0 up
  ip -n "rn50-$host" link set lo up
done

sleep 2 # for the carrier

# Stands in for ssh: runs a command line on a host, whose name is its address.
cat >"$work/on" <<'END'
#!/usr/bin/env bash
while [[ $1 == -* ]]; do shift; done
host=$1 && shift
exec ip netns exec "rn50-$host" unshare --uts bash -c "hostname $host; $*"
END
chmod +x "$work/on"

train() {
  "$work/on" $one "UCX_TLS=tcp,self UCX_NET_DEVICES=link0 mpirun -launcher ssh -launcher-exec $work/on" \
    "-hosts $one,$two -n 2 python train.py --config demo --data-train sample:val --device cpu" \
    "--image-shape 16 --accuracy-threshold none --threads 1 --timeout-seconds 10 ${*@Q}"
}

train --num-epochs 1 --output-dir "$work/whole" "$@"

echo "== with the link cut after the first checkpoint"
train --num-epochs 99 --output-dir "$work/cut" "$@" &
until [ -d "$work/cut/checkpoints" ] || ! kill -0 $!; do sleep 0.2; done
ip -n "rn50-$two" link set link0 down
SECONDS=0
wait $! && status=0 || status=$?
left() { for host in $one $two; do ip netns pids "rn50-$host"; done; }
while [ -n "$(left)" ] && [ $SECONDS -lt 40 ]; do sleep 0.5; done
echo "status $status; after $SECONDS s, left running: $(left | xargs -r ps -o comm= -p | xargs)"
[ "$status" != 0 ] && [ -z "$(left)" ]
