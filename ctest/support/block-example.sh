# shellcheck shell=bash
# Drives examples/block: a write recalls another client's lease, a client reclaims its leases from a
# server that has been killed and started again, and the server frees those of a client that is killed.
. ctest/support/lib.sh

start_server() {
  "$BIN/examples/block/block-server" "$TMPDIR/disk" >"$TMPDIR/log" 2>&1 &
  server=$!
  RDMARPC_TRANSPORT=tcp await_service $((0x20000f13)) 1
}

# hears LINE: from the client that stays.
hears() {
  local line
  read -rt 60 line <&"${reader[0]}"
  [ "$line" = "$1" ] || fail "the client said '$line', not '$1'"
}

# says COMMAND ANSWER
says() {
  echo "$1" >&"${reader[1]}"
  hears "$2"
}

another_writes() {
  printf 'write 7 %s\r\n\nwrite 39 other\n' "$1" | "$BIN/examples/block/block-client" "$TEST_HOST" >/dev/null
}

start_server
coproc reader { exec "$BIN/examples/block/block-client" "$TEST_HOST"; }
client=$!
says 'read 7' '7 from the server:'
says 'read 7' '7 from the cache:'
for text in first second; do
  another_writes $text
  says 'read 7' "7 from the server: $text"
  says 'read 7' "7 from the cache: $text"
done
"${LIBRDMARPC%/*}/rdmarpc" stat $server >"$TMPDIR/stat"
contains "$TMPDIR/stat" " ${RDMARPC_TRANSPORT:-shm} "

says 'read 8' '8 from the server:'

kill -KILL $server
wait $server || true
printf changed | dd of="$TMPDIR/disk" bs=65536 seek=8 conv=notrunc status=none
start_server
hears 'reclaimed 1 of 2 leases'
says 'read 7' '7 from the cache: second'
says 'read 8' '8 from the server: changed'
another_writes third
says 'read 7' '7 from the server: third'

kill -KILL "$client"
eventually grep -q '^freed 2 leases' "$TMPDIR/log"
another_writes fourth
refuses grep recall "$TMPDIR/log"
