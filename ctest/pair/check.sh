# shellcheck shell=bash
# `rdmarpc check` between two hosts: it passes with the server named by an address that has no RDMA
# device, and when only its TCP port gets through, it soon says what to let in.
# Host 1 serves. also-on: siw
. ctest/support/self-check.sh
TEST_SERVER=$LAB_PEER
ip address add "198.51.100.$LAB_HOST/24" dev lab1
ip link set lab1 up
restore() {
  ip address flush dev lab1
  ip link set lab1 down
  tc qdisc delete dev lab0 clsact 2>/dev/null || true
}
trap restore EXIT

# serve NAME: has the status of the server side, which must end by itself.
serve() {
  check_with 8192 --serve >"$1" &
  eventually grep -q Waiting "$1"
  barrier "$1"
  wait $!
}

if [ "$LAB_HOST" = 1 ]; then
  serve open
  contains open '^Serving 198.51.100.2$'
  refuses serve blocked
  barrier finished
  exit
fi

barrier open
passes 198.51.100.1
[ "$(grep -c "^  Port ${LAB_DEVICE}0/1: ACTIVE" rdmarpc-check.txt)" = 2 ]
contains rdmarpc-check.txt "^  Port .*addresses \\[$LAB_PEER"

# Only on the way in: Soft-RoCE takes a drop on the way out as a fault of the device.
modprobe -a sch_ingress cls_u32 act_gact
tc qdisc replace dev lab0 clsact
tc filter add dev lab0 ingress protocol ip prio 1 u32 match ip sport 20149 0xffff action pass
tc filter add dev lab0 ingress protocol ip prio 2 u32 match u32 0 0 action drop
barrier blocked
start=$SECONDS
refuses check_with 8192 "$LAB_PEER" | tee out
((SECONDS - start < 25)) || fail "it took $((SECONDS - start)) s"
contains out '^ok +address and route'
contains out "^FAILED +connecting +$LAB_PEER"
contains out '^FAILED +upgrade from TCP'
[ "$(grep -c 'To do: Let RDMA through .* UDP port 4791, and iWARP is TCP' out)" = 2 ]
contains out '^not run +bare RDMA Writes +needs a connection'
contains out '^not run +large replies +needs the upgrade'
barrier finished
