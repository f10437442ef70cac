# shellcheck shell=bash
# Which networks count as direct, and what NAT, a pod's veth and a firewall that forgets idle
# connections make of a link. The RDMA device is on lab0. time-limit: 600
. ctest/support/direct.sh

clean_up() {
  nft flush ruleset
  ip netns exec node ip link set lab2 netns $$ || true
  ip route flush 198.18.0.0/24
  ip address flush lab0 to 198.18.0.0/24
  for link in br0 bond0 pod; do ip link delete $link || true; done
  for n in 1 2; do ip address flush lab$n; ip link set lab$n down; done
}
trap clean_up EXIT
modprobe -a 8021q bridge macvlan veth vxlan nf_conntrack nft_ct nft_nat nft_chain_nat
modprobe bonding max_bonds=0
serve 7000
RDMARPC_INDIRECT=nat serve 7001
RDMARPC_INTERFACES=lab0 serve 7002
together

echo "A macvlan on a VLAN on a bridge on a bond, as the management network"
ip link add bond0 type bond mode active-backup
ip link set lab1 master bond0
ip link add br0 type bridge
ip link set bond0 master br0 up
ip link set br0 up
ip link add link br0 br0.5 up type vlan id 5
ip link add link br0.5 mac0 type macvlan mode bridge
on_interface mac0 198.51.100
gets_rdma 198.51.100.1 7000 text
together

echo "A tunnel among the server's ports, whatever the client's settings"
if is_server; then ip link add vx0 master br0 type vxlan id 5 dstport 4789; fi
together
RDMARPC_INDIRECT=any stays_on_tcp 'mac0 over br0.5 over br0 over vx0, which is of kind vxlan' 198.51.100.1 7000 bridged
if is_server; then ip link delete vx0; fi

echo "Routed RoCE"
ip address add "198.18.0.$LAB_HOST/32" dev lab0
route=("198.18.0.$((3 - LAB_HOST))" via "$LAB_PEER" src "198.18.0.$LAB_HOST")
ip route add "${route[@]}"
together
gets_rdma 198.18.0.1 7000 text
together

echo "A lower MTU on the client's route could hide IPsec"
is_server || ip route change "${route[@]}" mtu 1400
gets '^tcp: .*its MTU is 1400, and that of lab0 is 9000' 198.18.0.1 7000 text
together
if is_server; then contains "$TMPDIR/log.7000" 'the client finds that .* MTU is 1400'; fi

echo "NAT"
if is_server; then
  nft 'add table nat; add chain nat in { type nat hook prerouting priority dstnat; }
    add rule nat in tcp dport 8000 dnat to 198.51.100.1:7000
    add rule nat in tcp dport 8001 dnat to 198.51.100.1:7001'
fi
together
RDMARPC_INDIRECT=nat gets '^tcp: .*a proxy, a tunnel or NAT' "$LAB_PEER" 8000 text
gets '^tcp: .*a proxy, a tunnel or NAT' "$LAB_PEER" 8001 text
RDMARPC_INDIRECT=nat gets_rdma "$LAB_PEER" 8001 text
together

echo "A firewall that forgets a connection after 2 idle seconds"
if is_server; then
  nft 'flush ruleset; add table wall; add chain wall in { type filter hook input priority filter; }
    add rule wall in tcp dport 7000 ct state invalid counter reject with tcp reset'
  sysctl -q net.netfilter.nf_conntrack_tcp_{loose=0,timeout_established=2}
fi
together
gets_rdma "$LAB_PEER" 7000 text 5
RDMARPC_TRANSPORT=rsocket gets '^rsocket: ' "$LAB_PEER" 7000 text 5
together
if is_server; then
  nft list chain wall in >"$out"
  contains "$out" 'packets 0 '
else
  # It does forget one that is idle.
  exec 3<>"/dev/tcp/$LAB_PEER/7000"
fi
together
if ! is_server; then
  sleep 3
  echo >&3
  refuses timeout 20 cat <&3 2>"$out"
  contains "$out" 'reset by peer'
fi
together
nft flush ruleset

# in_pod HOST: that host reaches the other through a veth and a router, as a pod does through its node.
in_pod() {
  local other=$((3 - $1))
  if [ "$LAB_HOST" = "$1" ]; then
    ip netns add node
    ip link set lab2 netns node
    ip link add pod up type veth peer name host netns node
    ip address add "203.0.113.$1/32" peer 203.0.113.9 dev pod
    ip route add "203.0.113.$other" via 203.0.113.9
    ip -n node -batch - <<END
link set host up
link set lab2 up
address add 203.0.113.9 peer 203.0.113.$1 dev host
address add 203.0.113.9 peer 203.0.113.$other dev lab2
END
    ip netns exec node sysctl -q net.ipv4.ip_forward=1
  else
    ip link set lab2 up
    ip address add "203.0.113.$other/32" peer 203.0.113.9 dev lab2
    ip route add "203.0.113.$1" via 203.0.113.9
  fi
  together
}

leave_pod() {
  together
  if [ "$LAB_HOST" = "$1" ]; then
    ip link delete pod
    ip -n node link set lab2 netns $$
    ip netns delete node
  fi
  ip address flush lab2
  ip link set lab2 down
}

echo "The client is in a pod with a second network"
in_pod 2
gets '^tcp: .*leaves by pod .* RDMARPC_INTERFACES' 203.0.113.1 7000 text
RDMARPC_INDIRECT=any gets '^tcp: .*leaves by pod' 203.0.113.1 7000 text
RDMARPC_INTERFACES=lab0 gets_rdma 203.0.113.1 7000 text
leave_pod 2

echo "The server is"
in_pod 1
RDMARPC_INTERFACES=lab0 gets '^tcp: .*at the server, .*leaves by pod' 203.0.113.1 7000 text
gets_rdma 203.0.113.1 7002 text
leave_pod 1
