# shellcheck shell=bash
# An adapter that has no reliable connections, at either end, leaves a client in `auto` on TCP, with
# the right answers and a reason that says why.
. ctest/support/lib.sh

# The server alone names the transport, so that the client is free to fall back, but not to shm.
unset RDMARPC_TRANSPORT
export TEST_ADAPTER_LOG=$TMPDIR/violations

# ledger ADAPTER ARGUMENT...
ledger() {
  TEST_ADAPTER=$1 LD_PRELOAD="$LIBRDMARPC $BIN/adapters.so" exec "$BIN/tools/ledger" "${@:2}"
}

# check SERVER-ADAPTER CLIENT-ADAPTER REGEX
check() {
  RDMARPC_TRANSPORT=rdma ledger "$1" serve &
  await_service $((0x20000099)) 1
  (ledger "$2" sizes "$TEST_HOST" 1 9001 300000) | tee "$TMPDIR/log"
  contains "$TMPDIR/log" "$3"
  kill $!
  wait $! || true
}

reason='^tcp after 0 .*(reliable connections|queue pair: Operation not supported)'
check mlx5 mlx5 '^rdma after 0 '
check efa efa "$reason"
check efa mlx5 "$reason"
[ ! -e "$TEST_ADAPTER_LOG" ] || fail "$(<"$TEST_ADAPTER_LOG")"
