# shellcheck shell=bash
# For tests that add and remove the lab's devices, and call the service of tools/ledger.c.
. ctest/support/lib.sh
LEDGER=$((0x20000099))

# add_device NAME INTERFACE
add_device() {
  rdma link add "$1" type "$LAB_DEVICE" netdev "$2"
  chmod 666 /dev/infiniband/uverbs*
}

# remove_device NAME: it must not wait for the processes that have used the device.
remove_device() {
  timeout 30 rdma link delete "$1" || fail "the removal of $1 waited"
}

ledger() { LD_PRELOAD=$LIBRDMARPC RDMARPC_LOG=info exec "$BIN/tools/ledger" "$@"; }

# runs_on LOG TRANSPORT: for `ledger load`.
runs_on() { tail -n 2 "$1" | grep -c "progress on $2" | grep -q 2; }

# answers HOST [PING-OPTION...]: calls go by RDMA.
answers() {
  "${LIBRDMARPC%/*}/rdmarpc" ping --transport rdma --count 50 "${@:2}" "$1" $LEDGER 1 | grep '^Transport: rdma'
}
