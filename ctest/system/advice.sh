# shellcheck shell=bash
# A misspelt setting, a missing device and a low locked-memory limit each give one line that says
# what to do. Devices here are files in the sandbox; ctest/lab/command.sh has a real one.
. ctest/support/file-example.sh
PATH=${LIBRDMARPC%/*}:$PATH
cd "$TMPDIR"
# A connection over loopback gets no RDMA, whatever the devices.
TEST_HOST=192.0.2.1
ip address add $TEST_HOST dev lo
start_server preloaded
look() { rdmarpc run "$@" "$BIN/examples/stock/file-client" "$TEST_HOST" stat . >/dev/null 2>out; }
one_line() {
  contains out "$1"
  [ "$(wc -l <out)" = 1 ] || fail "more than one line: $(<out)"
}

RDMARPC_TRANSPORTS=shm look --log off
one_line 'RDMARPC_TRANSPORTS is not a setting.*did you mean RDMARPC_TRANSPORT\?'
refuses look --transport rmda
one_line 'RDMARPC_TRANSPORT="rmda" is not valid: use one of auto, rdma, shm'

mount -t tmpfs tmpfs /sys/class
refuses look --transport rdma
one_line 'no RDMA device: load its driver'
rdmarpc info >out
contains out '^To this host: shm$'
contains out '^To another host: tcp \(no RDMA device: load .*rdma link add'

port=/sys/class/infiniband/mock0/ports/1
mkdir -p $port/gid_attrs/ndevs dev/infiniband
echo '1: DOWN' >$port/state
echo lo >$port/gid_attrs/ndevs/0
touch dev/null
mount --bind /dev/null dev/null
mount --rbind dev /dev
rdmarpc info >out
contains out 'tcp \(.*load the rdma_ucm module'
touch dev/infiniband/rdma_cm
rdmarpc info >out
contains out '^mock0 +1 +DOWN .* lo +127.0.0.1'
contains out 'tcp \(no port is active: check'
echo '4: ACTIVE' >$port/state
rdmarpc info >out
contains out '^To another host: rdma through mock0'
rdmarpc info --device mock1 >out
contains out 'there is no device mock1'

# Root has no limit, so this is another user.
limited() { (ulimit -l 16 && unshare --map-user=1000 --map-group=1000 "$@"); }
limited rdmarpc info >out
contains out '^Locked memory: 16 KiB, which is low'
contains out '^To another host: tcp \(the locked-memory limit of 16 KiB .*ulimit -l or LimitMEMLOCK'
stop_server
limited rdmarpc run "$BIN/examples/stock/file-server" "$served" &
await_service $FILE_PROG 1
refuses look --transport rdma
one_line 'at the server, the locked-memory limit of 16 KiB .*: raise it with ulimit -l or LimitMEMLOCK'
