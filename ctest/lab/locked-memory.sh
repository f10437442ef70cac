# shellcheck shell=bash
# A user other than root gets RDMA for any size within 8 MiB of locked memory. With 64 KiB at either
# end, the answers are right and the reason says why they came by TCP.
# also-on: siw
. ctest/support/lib.sh

cp "$LIBRDMARPC" "$BIN/tools/ledger" "$TMPDIR"
cd "$TMPDIR"
# The server alone names the transport, so that the client is free to fall back, but not to shm.
unset RDMARPC_TRANSPORT

# as_user KIBIBYTES COMMAND...
as_user() {
  exec prlimit --memlock=$(($1 << 10)) setpriv --reuid 65534 --regid 65534 --clear-groups \
    env LD_PRELOAD="$TMPDIR/librdmarpc.so" "${@:2}"
}

# check SERVER-KIBIBYTES CLIENT-KIBIBYTES REGEX LENGTH...
check() {
  as_user "$1" RDMARPC_TRANSPORT=rdma ./ledger serve &
  await_service $((0x20000099)) 1
  (as_user "$2" ./ledger sizes "$TEST_HOST" "${@:4}") | tee log
  contains log "$3"
  kill $!
  wait $! || true
}

check 8192 8192 '^rdma after 0 ' 1 9001 300000 1048576 1056769 3000001 700000 $((20 << 20)) 5
check 8192 64 '^tcp .*locked-memory limit of 64 KiB' 1 9001 3000001
check 64 8192 '^tcp .*locked-memory limit of 64 KiB' 1 9001 3000001
