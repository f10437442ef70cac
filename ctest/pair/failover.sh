# shellcheck shell=bash
# Calls that are not idempotent go on, with no pause over 5 seconds, while RoCE is dropped and while
# a device is removed. The connection upgrades again when the path is back.
. ctest/support/lib.sh

log=$TMPDIR/log
ledger() { LD_PRELOAD=$LIBRDMARPC RDMARPC_LOG=info exec "$BIN/tools/ledger" "$@"; }

restore_device() {
  eventually rdma link add rxe0 type rxe netdev lab0
  chmod 666 /dev/infiniband/uverbs*
}

if [ "$LAB_HOST" = 1 ]; then
  ledger serve &
  server=$!
  barrier removal
  # It waits for the processes that have the device open.
  rdma link delete rxe0 &
  barrier finished
  kill $server
  wait
  restore_device
  barrier restored
  exit
fi

drop_roce() {
  # Only on the way in: Soft-RoCE takes a drop on the way out as a fault of the device.
  tc filter add dev lab0 ingress protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff action drop
}
pass_roce() { tc filter delete dev lab0 ingress; }

# start THREADS SECONDS
start() {
  ledger load "$LAB_PEER" "$1" "$2" >"$log" &
  client=$!
}

runs_on() { tail -n 2 "$log" | grep -c "progress on $1" | grep -q 2; }

stop() {
  kill $client
  wait $client || fail "$(tail -n 1 "$log")"
  tail -n 1 "$log"
}

modprobe -a sch_ingress cls_u32 act_gact
# Only once, while all is quiet: a change of qdisc drops packets on their way out.
tc qdisc add dev lab0 clsact
trap pass_roce EXIT
await_service $((0x20000099)) 1 "$LAB_PEER"

echo "Blocked from the start: no call waits for the attempt"
drop_roce
start 1 5
eventually runs_on tcp
sleep 3
stop
pass_roce

for threads in 1 4; do
  echo "Dropped under $threads threads"
  start $threads 5
  eventually runs_on rdma
  drop_roce
  eventually runs_on tcp
  pass_roce
  eventually runs_on rdma
  stop
done

echo "The client's device is removed"
start 4 5
eventually runs_on rdma
rdma link delete rxe0 &
eventually runs_on tcp
stop
wait
restore_device

echo "The server's device is removed"
start 4 5
eventually runs_on rdma
barrier removal
eventually runs_on tcp
stop
barrier finished
barrier restored
