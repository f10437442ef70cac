# shellcheck shell=bash
# Calls that are not idempotent go on, with no pause over 5 seconds, while RDMA packets are dropped and
# while a device is removed. The connection upgrades again when the path is back. also-on: siw
. ctest/support/devices.sh
device=${LAB_DEVICE}0 log=$TMPDIR/log

if [ "$LAB_HOST" = 1 ]; then
  ledger serve &
  barrier removal
  remove_device "$device"
  barrier removed
  add_device "$device" lab0
  barrier restored
  exit
fi

drop_rdma() {
  # Only on the way in: Soft-RoCE takes a drop on the way out as a fault of the device.
  local filter=(tc filter add dev lab0 ingress protocol ip)
  if [ "$LAB_DEVICE" = rxe ]; then
    "${filter[@]}" u32 match ip protocol 17 0xff match ip dport 4791 0xffff action drop
  else
    # iWARP is the TCP whose port at this end is not a reserved one, as those of RPC are.
    "${filter[@]}" priority 1 u32 match ip dport 0 0xfc00 action pass
    "${filter[@]}" priority 2 u32 match ip sport 111 0xffff action pass
    "${filter[@]}" priority 3 u32 match ip protocol 6 0xff action drop
  fi
}
pass_rdma() { tc filter delete dev lab0 ingress; }

# start THREADS SECONDS
start() {
  ledger load "$LAB_PEER" "$1" "$2" >"$log" &
  client=$!
}

stop() {
  kill $client
  wait $client || fail "$(tail -n 1 "$log")"
  tail -n 1 "$log"
}

modprobe -a sch_ingress cls_u32 act_gact
# Only once, while all is quiet: a change of qdisc drops packets on their way out.
tc qdisc replace dev lab0 clsact
trap pass_rdma EXIT
await_service $LEDGER 1 "$LAB_PEER"

echo "Blocked from the start: no call waits for the attempt"
drop_rdma
start 1 5
eventually runs_on "$log" tcp
sleep 3
stop
pass_rdma

for threads in 1 4; do
  echo "Dropped under $threads threads"
  start $threads 5
  eventually runs_on "$log" rdma
  drop_rdma
  eventually runs_on "$log" tcp
  pass_rdma
  eventually runs_on "$log" rdma
  stop
done

echo "The client's device is removed"
start 4 5
eventually runs_on "$log" rdma
remove_device "$device"
eventually runs_on "$log" tcp
add_device "$device" lab0
eventually runs_on "$log" rdma
stop

echo "The server's device is removed"
start 4 5
eventually runs_on "$log" rdma
barrier removal
eventually runs_on "$log" tcp
barrier removed
eventually runs_on "$log" rdma
stop
barrier restored
