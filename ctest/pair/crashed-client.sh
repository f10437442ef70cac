# shellcheck shell=bash
# A standard client whose host falls silent is found and freed, and an idle Linux mount is kept.
# also-on: siw
. ctest/support/devices.sh
. ctest/support/nfs.sh
log=$TMPDIR/log

trap 'leave_nfs; kill $(jobs -p) || true; wait; rdma link delete "${LAB_DEVICE}1"; ip address flush lab1; ip link set lab1 down' EXIT
ip address add "198.51.100.$LAB_HOST/24" dev lab1
ip link set lab1 mtu 9000 up
add_device "${LAB_DEVICE}1" lab1

if [ "$LAB_HOST" = 1 ]; then
  RDMARPC_LOG=info RDMARPC_LISTEN=$LAB_IP:20049 LD_PRELOAD=$LIBRDMARPC \
    "$BIN/examples/nfs/nfs-server" "$served" "$LAB_PEER" 2>"$log.nfs" &
  RDMARPC_LISTEN=198.51.100.1:20049 ledger serve 2>"$log" &
  for file in "$log" "$log.nfs"; do eventually grep 'listening for RPC-over-RDMA' "$file"; done
  has_pairs() { [ "$(rdma resource show qp | grep -c "type RC.* comm ledger")" = "$1" ]; }
  descriptors() { find /proc/$!/fd | wc -l; }
  barrier serving
  barrier connected
  has_pairs 1
  before=$(descriptors)
  barrier counted
  eventually has_pairs 0
  contains "$log" 'dropped the connection of .*198.51.100.2'
  (($(descriptors) <= before - 3))
  barrier freed
  barrier read
  [ "$(grep -c 'a standard client' "$log.nfs")" = 1 ]
else
  barrier serving
  mount_example "$LAB_PEER"
  echo kept >"$mnt/file"
  "${LIBRDMARPC%/*}/rdmarpc" ping --count 100000000 --poll never --nettype rdma 198.51.100.1 $LEDGER 1 &
  is_calling() { "${LIBRDMARPC%/*}/rdmarpc" stat $! | grep -E '^client .* rdma +[1-9]'; }
  eventually is_calling
  kill -STOP $!
  barrier connected
  barrier counted
  ip link set lab1 down
  kill -KILL $!
  barrier freed
  [ "$(dd if="$mnt/file" iflag=direct status=none)" = kept ]
  barrier read
fi
barrier finished
