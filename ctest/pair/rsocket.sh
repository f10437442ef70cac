# shellcheck shell=bash
# The unmodified file example runs over rsockets between two hosts.
. ctest/support/lib.sh

example=$BIN/examples/stock
if [ "$LAB_HOST" = 1 ]; then
  mkdir "$TMPDIR/served"
  RDMARPC_LOG=info LD_PRELOAD=$LIBRDMARPC "$example/file-server" "$TMPDIR/served" 2>"$TMPDIR/log" &
  server=$!
  await_service $((0x20000f11)) 1
  barrier serving
  barrier finished
  contains "$TMPDIR/log" "server for $LAB_PEER:[0-9]+: rsocket"
  eventually eval "! grep -q rdmarpc-rsocket /proc/$server/task/*/comm"
else
  client() {
    RDMARPC_TRANSPORT=rsocket RDMARPC_LOG=info LD_PRELOAD=$LIBRDMARPC \
      "$example/file-client" "$LAB_PEER" "$@" 2>&1 | tee "$TMPDIR/log"
    contains "$TMPDIR/log" "client of $LAB_PEER:[0-9]+: rsocket"
  }
  head -c 600001 /dev/urandom >"$TMPDIR/file"
  barrier serving
  packets=$(rdma_counter sent_pkts)
  client put "$TMPDIR/file" copy
  RDMARPC_POLL=never client get copy "$TMPDIR/back"
  cmp "$TMPDIR/file" "$TMPDIR/back"
  (($(rdma_counter sent_pkts) - packets > 600001 / 4096)) || fail "RDMA did not carry the file"
  capture_lacks 'tcp.len > 1000'
  barrier finished
fi
