# shellcheck shell=bash
# Both kinds of listener come back when the device appears late, is reloaded, or its bond fails over.
# also-on: siw
. ctest/support/devices.sh
device=${LAB_DEVICE}0 log=$TMPDIR/log

restore() {
  kill "${servers[@]}"
  wait
  if [ -e /sys/class/net/bond0 ]; then ip link delete bond0; ip link delete port1; ip link delete port2; fi
  [ -e /sys/class/infiniband/"$device" ] || add_device "$device" lab0
}

# The limit counts to the start of the calls, since the guest is slow to start programs.
both_answer_within_5_seconds() {
  local before began=$SECONDS
  until [[ $(grep 'for RPC-over-RDMA' "$log" | tail -n 1) =~ :\ (now\ )?listening ]]; do
    ((SECONDS - began < 5)) || fail "no listener: $(cat "$log")"
    sleep 0.1
  done
  before=$(rdma_counter sent_pkts "$2")
  answers "$1"
  answers "$1" --nettype rdma
  (($(rdma_counter sent_pkts "$2") > before))
}

has_had_two_standard_clients() { [ "$(grep -c 'a standard client' "$log")" = 2 ]; }

serve() {
  RDMARPC_LISTEN=$1 ledger serve 2>"$log" &
  servers=($!)
  await_service $LEDGER 1
}

stop() {
  kill "${servers[@]}"
  wait "${servers[@]}" || true
}

trap restore EXIT
for address in 20049 "$LAB_IP:20049"; do
  echo "At $address, the device comes after the server"
  remove_device "$device"
  serve "$address"
  refuses answers "$LAB_IP"
  contains "$log" 'not listening for RPC-over-RDMA.*no RDMA device'
  add_device "$device" lab0
  both_answer_within_5_seconds "$LAB_IP" "$device"

  echo "It is removed under a busy client, and comes back"
  "${LIBRDMARPC%/*}/rdmarpc" ping --count 100000000 --nettype rdma "$LAB_IP" $LEDGER 1 &
  eventually has_had_two_standard_clients
  remove_device "$device"
  refuses wait $!
  add_device "$device" lab0
  both_answer_within_5_seconds "$LAB_IP" "$device"
  stop
done

echo "A bond fails over, and takes its new port's hardware address"
modprobe bonding max_bonds=0
ip -batch - <<'BATCH'
link add bond0 type bond mode active-backup fail_over_mac active miimon 100
link add port1 type dummy
link add port2 type dummy
link set port1 master bond0
link set port2 master bond0
link set bond0 up
address add 198.51.100.1/24 dev bond0
BATCH
add_device "${LAB_DEVICE}1" bond0
RDMARPC_INTERFACES=bond0 serve 198.51.100.1:20049
both_answer_within_5_seconds 198.51.100.1 "${LAB_DEVICE}1"
ip link set bond0 type bond active_slave port2
eventually grep "$log" -e 'has ended: its interface has moved'
eventually grep "$log" -e 'no longer listening for RDMA at 198.51.100.1'
both_answer_within_5_seconds 198.51.100.1 "${LAB_DEVICE}1"

echo "An address moves to another device"
stop
RDMARPC_INTERFACES=bond0,lab0 serve 20049
answers "$LAB_IP" --interfaces bond0
ip address delete 198.51.100.1/24 dev bond0
ip address add 198.51.100.1/24 dev lab0
ip address add 198.51.100.2/24 dev bond0
sleep 1
for _ in 1 2 3; do answers 198.51.100.1; done
[ "$(rdma resource show cm_id link "${LAB_DEVICE}1" | grep -c 'LISTEN.*198.51.100.1:')" = 0 ]
ip address delete 198.51.100.1/24 dev lab0
