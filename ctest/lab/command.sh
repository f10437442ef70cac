# shellcheck shell=bash
# The command sees the lab's device, and calls through it.
. ctest/support/file-example.sh
PATH=${LIBRDMARPC%/*}:$PATH
cd "$TMPDIR"

rdmarpc info "$TEST_HOST" >out
contains out "^rxe0 +1 +ACTIVE +Ethernet .* lab0 +.*$LAB_IP"
contains out "^To $TEST_HOST: rdma through rxe0"

start_server preloaded
rdmarpc ping --count 20 "$TEST_HOST" $FILE_PROG 1 >out
contains out '^Transport: rdma'
rdmarpc stat $server >out
contains out 'upgrades 1,'
contains out 'sends [1-9]'

ulimit -l 16
refuses setpriv --reuid 65534 --regid 65534 --clear-groups \
  rdmarpc ping "$TEST_HOST" $FILE_PROG 1 2>out
contains out 'locked-memory limit of 16 KiB .*: raise it'
[ "$(wc -l <out)" = 1 ]
