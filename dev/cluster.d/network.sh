# shellcheck shell=bash
# One network namespace per node, on a bridge in the first.

in_net() { local n=$1; shift; PATH=$TOOLS/bin:$PATH:$SYS_PATH nsenter --net="$RUN/netns/$n" "$@"; }

make_network() {
  local n m
  mkdir "$RUN/netns"
  for n in 1 $(node_numbers | tail -n +2); do
    touch "$RUN/netns/$n"; unshare --net="$RUN/netns/$n" true
    in_net "$n" ip link set lo up
    if ((n == 1)); then
      in_net 1 ip link add eth0 type bridge
      in_net 1 ip link set eth0 address 02:00:00:00:00:01
      has_proxy || in_net 1 ip addr add "$SERVICES.1/32" dev lo
    else
      in_net 1 ip link add "node$n" type veth peer name eth0 netns "$RUN/netns/$n"
      in_net 1 ip link set "node$n" master eth0 up
    fi
    in_net "$n" ip addr add "$NET.$n/24" dev eth0
    in_net "$n" ip link set eth0 up
    in_net "$n" sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward' # a per-namespace setting
    in_net "$n" ip route add "$SERVICES.0/24" dev eth0        # kube-proxy rewrites these
    for m in $(node_numbers); do
      ((m == n)) || in_net "$n" ip route add "$PODS.$m.0/24" via "$NET.$m"
    done
  done
}

remove_network() {
  local file
  for file in "$RUN"/netns/*; do umount -l "$file" 2>/dev/null || true; rm -f "$file"; done
}
