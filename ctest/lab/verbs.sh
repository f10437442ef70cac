# shellcheck shell=bash
# The Rust tests of the verbs fabric: on the device as it is, and on a second one that is chosen by
# name, has its limits lowered, is reached by IPv6, and is then removed.
# also-on: siw
. ctest/support/lib.sh

run() {
  "$BIN/rust-tests" --ignored --test-threads 1 "$@" 2>&1 | tee "$TMPDIR/log"
  contains "$TMPDIR/log" 'test result: ok. [1-9]'
}

run fabric::verbs rpcrdma::tests::on_verbs --skip removing

ip link add spare0 type dummy
trap 'ip link delete spare0' EXIT
ip link set spare0 mtu 9000 up
ip -6 address add 2001:db8:1::1/64 dev spare0 nodad
rdma link add "${LAB_DEVICE}1" type "$LAB_DEVICE" netdev spare0
chmod 666 /dev/infiniband/uverbs*

# The first device does not have that address, so choosing it must fail.
refuses env TEST_HOST=2001:db8:1::1 RDMARPC_DEVICE="${LAB_DEVICE}0" \
  "$BIN/rust-tests" --ignored verbs::tests::aborting >"$TMPDIR/log" 2>&1
contains "$TMPDIR/log" 'no RDMA (device ...0|route)|refused the RDMA'

export TEST_HOST=2001:db8:1::1 RDMARPC_DEVICE=${LAB_DEVICE}1 RDMARPC_TOS=104
export RDMARPC_DEVICE_LIMITS=inline=0,reads=1,queue=4,transfer=8192,windows=0
run fabric::verbs rpcrdma::tests::on_verbs --skip removing
SPARE_DEVICE=${LAB_DEVICE}1 run verbs::tests::removing
eventually test ! -e /sys/class/infiniband/"${LAB_DEVICE}1"
