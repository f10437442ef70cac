# shellcheck shell=bash
# The client knows only the server's address on a management network, lab2. Its connections find
# both RDMA ports, spread over them, move when one fails, and keep to RDMARPC_INTERFACES.
. ctest/support/devices.sh
server=203.0.113.1 log=$TMPDIR/log
export RDMARPC_TRANSPORT=rdma

trap 'kill $(jobs -p) || true; wait; rdma link delete rxe1; for n in 1 2; do ip address flush lab$n; ip link set lab$n down; done' EXIT
ip address add "198.51.100.$LAB_HOST/24" dev lab1
ip address add "203.0.113.$LAB_HOST/24" dev lab2
ip link set lab1 mtu 9000 up
ip link set lab2 up
add_device rxe1 lab1

if [ "$LAB_HOST" = 1 ]; then
  ledger serve 2>"$log" &
  barrier spread
  contains "$log" 'server for 203.0.113.2:[0-9]+: rdma'
  refuses grep -E 'server for (192|198)' "$log"
  kill $!
  wait $! || true
  RDMARPC_INTERFACES='lab1, lab2' ledger serve &
  barrier limited
  barrier finished
  exit
fi

# carrier [PING-OPTION...]: prints the device that carries a new connection's calls.
carrier() {
  local counts=("$(rdma_counter sent_pkts rxe0)" "$(rdma_counter sent_pkts rxe1)") n
  answers $server "$@" >&2
  for n in 0 1; do
    if (($(rdma_counter sent_pkts rxe$n) - counts[n] >= 50)); then echo rxe$n; fi
  done
}
drop_roce() {
  tc filter add dev "$1" ingress protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff action drop
}

await_service $LEDGER 1 $server
[ "$({ carrier; carrier; } | sort | xargs)" = 'rxe0 rxe1' ]
[ "$({ carrier --interfaces lab1; carrier --interfaces lab1; } | xargs)" = 'rxe1 rxe1' ]
refuses answers $server --interfaces lab2 2>"$log"
contains "$log" 'no RDMA route .* RDMARPC_INTERFACES=lab2'

echo "The port under a connection fails"
modprobe -a sch_ingress cls_u32 act_gact
for n in 0 1; do tc qdisc replace dev lab$n clsact; done
before=$(rdma_counter sent_pkts rxe0)
ledger load $server 2 30 >"$log" 2>&1 &
eventually runs_on "$log" rdma
dead=$(($(rdma_counter sent_pkts rxe0) - before > 10 ? 0 : 1)) alive=rxe$((1 - dead))
before=$(rdma_counter sent_pkts $alive)
drop_roce lab$dead
has_moved() { (($(rdma_counter sent_pkts $alive) > before + 100)) && runs_on "$log" rdma; }
eventually has_moved
kill $!
wait $! || fail "$(tail "$log")"
contains "$log" 'rdma failed'

echo "New connections get past the dead port"
[ "$({ carrier; carrier; } | xargs)" = "$alive $alive" ]
tc filter delete dev lab$dead ingress

barrier spread
barrier limited
await_service $LEDGER 1 $server
[ "$({ carrier; carrier; } | xargs)" = 'rxe1 rxe1' ]
barrier finished
