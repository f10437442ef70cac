# shellcheck shell=bash
# Drives examples/file. A WAY is stock, preloaded, relinked or zerocopy.
. ctest/support/lib.sh

FILE_PROG=$((0x20000f11))
served=$TMPDIR/served
mkdir "$served"

# example WAY server|client ARGUMENT...: becomes that program, so call it in a subshell.
example() {
  if [ "$1" = preloaded ]; then
    LD_PRELOAD=$LIBRDMARPC exec "$BIN/examples/stock/file-$2" "${@:3}"
  fi
  exec "$BIN/examples/$1/file-$2" "${@:3}"
}

client() { (example "$1" client "${@:2}"); }

start_server() {
  example "$1" server "$served" &
  server=$!
  eventually rpcinfo -T udp "$TEST_HOST" $FILE_PROG 1
}

stop_server() {
  kill "$server"
  wait "$server" || [ $? = 143 ]
  rpcinfo -d $FILE_PROG 1
}

# round_trip FILE WAY CLIENT-ARGUMENT...: the file must reach $served and come back intact.
round_trip() {
  rm -f "$served/copy" "$TMPDIR/back"
  client "${@:2}" put "$1" copy
  cmp "$1" "$served/copy"
  client "${@:2}" get copy "$TMPDIR/back"
  cmp "$1" "$TMPDIR/back"
}
