# shellcheck shell=bash
# bad_links TEST-TO-SKIP: runs src/runtime/server/bad_links.rs on $RDMARPC_TRANSPORT, against a new server.
bad_links() {
  LD_PRELOAD=$LIBRDMARPC "$BIN/tools/ledger" serve &
  export SERVER_PID=$! SERVER
  await_service $((0x20000099)) 1
  SERVER=$TEST_HOST:$(rpcinfo -p "$TEST_HOST" | awk -v program=$((0x20000099)) '$1 == program { print $4 }')
  "$BIN/rust-tests" --ignored --test-threads 1 server::bad_links --skip "$1" 2>&1 | tee "$TMPDIR/log"
  contains "$TMPDIR/log" 'test result: ok. [1-9]'
}
