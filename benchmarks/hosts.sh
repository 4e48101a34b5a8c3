#!/usr/bin/env bash
# Sourced. Makes hosts out of network namespaces on one bridge. Needs root, iproute2 and MPICH.
#   make_hosts N; on_hosts COMMAND... runs one rank on each; in_host I COMMAND... runs on one.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
. scripts/environment.sh
work=$(mktemp -d)
hosts=()

left_running() { for host in "${hosts[@]}"; do ip netns pids "rn50-$host"; done; }
in_host() { ip netns exec "rn50-10.50.0.$1" "${@:2}"; }

remove_hosts() {
  left_running | xargs -r kill -9
  for name in "${hosts[@]}" switch; do ip netns del "rn50-$name"; done
  rm -rf "$work"
}

make_hosts() {
  trap remove_hosts EXIT
  ip netns add rn50-switch
  ip -n rn50-switch link add bridge0 up type bridge
  for number in $(seq "$1"); do
    hosts+=("10.50.0.$number")
    ip netns add "rn50-10.50.0.$number"
    ip link add link0 netns "rn50-10.50.0.$number" type veth peer name "port$number" netns rn50-switch
    ip -n rn50-switch link set "port$number" master bridge0 up
    in_host "$number" ip address add "10.50.0.$number/24" dev link0
    in_host "$number" ip link set link0 up
    in_host "$number" ip link set lo up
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
}

on_hosts() {
  "$work/on" "${hosts[0]}" "UCX_TLS=tcp,self UCX_NET_DEVICES=${INTERFACE:-link0} mpirun -launcher ssh" \
    "-launcher-exec $work/on -hosts $(IFS=,; echo "${hosts[*]}") -n ${#hosts[@]} ${*@Q}"
}
