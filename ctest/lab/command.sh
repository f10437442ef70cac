# shellcheck shell=bash
# The command sees the lab's device, and calls through it.
. ctest/support/file-example.sh
PATH=${LIBRDMARPC%/*}:$PATH
cd "$TMPDIR"

rdmarpc info "$TEST_HOST" >out
contains out "^rxe0 +1 +ACTIVE +Ethernet .* lab0 +.*$LAB_IP"
contains out "^To $TEST_HOST: rdma through rxe0"

RDMARPC_TRANSPORT=auto RDMARPC_LISTEN=20049 start_server preloaded
rdmarpc ping --count 20 "$TEST_HOST" $FILE_PROG 1 >out
contains out '^Transport: rdma'
rdmarpc stat $server >out
contains out 'upgrades 1,'
contains out 'sends [1-9]'

# shows TRANSPORT REASON PING-OPTION...: both ends have a row with calls and a latency.
shows() {
  rdmarpc ping --count 100000000 --poll never "${@:3}" "$TEST_HOST" $FILE_PROG 1 &
  local row="$LAB_IP:[0-9]+ +$1 +[1-9][0-9]* +[0-9]+ +[0-9.]+ [mu]?s"
  eventually listed $! "^client +$row"
  eventually listed $server "^server +$row +$2"
  kill $!
}
listed() { rdmarpc stat "$1" >out && cat out && grep -Eq "$2" out; }
shows rdma 'a standard client' --nettype rdma

ulimit -l 16
refuses setpriv --reuid 65534 --regid 65534 --clear-groups \
  rdmarpc ping "$TEST_HOST" $FILE_PROG 1 2>out
contains out 'locked-memory limit of 16 KiB .*: raise it'
[ "$(wc -l <out)" = 1 ]
