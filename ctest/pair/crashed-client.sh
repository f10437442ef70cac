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
  RDMARPC_LOG=info RDMARPC_LISTEN=20049 LD_PRELOAD=$LIBRDMARPC \
    "$BIN/examples/nfs/nfs-server" "$served" "$LAB_PEER" 2>"$log" &
  eventually grep 'listening for RPC-over-RDMA' "$log"
  has_pairs() { [ "$(rdma resource show qp pid $! | grep -c 'type RC')" = "$1" ]; }
  barrier serving
  barrier mounted
  sockets=$(find /proc/$!/fd | wc -l)
  barrier connected
  has_pairs 2
  barrier crashed
  eventually has_pairs 1
  contains "$log" 'dropped the connection of .*198.51.100.2'
  barrier freed
  barrier read
  [ "$(grep -c 'a standard client' "$log")" = 2 ]
  # The second device stays open.
  (($(find /proc/$!/fd | wc -l) <= sockets + 3))
else
  barrier serving
  mount_example "$LAB_PEER"
  echo kept >"$mnt/file"
  barrier mounted
  "${LIBRDMARPC%/*}/rdmarpc" ping --count 100000000 --poll never --nettype rdma 198.51.100.1 100003 3 &
  is_calling() { "${LIBRDMARPC%/*}/rdmarpc" stat $! | grep -E '^client .* rdma +[1-9]'; }
  eventually is_calling
  kill -STOP $!
  barrier connected
  ip link set lab1 down
  kill -KILL $!
  barrier crashed
  barrier freed
  [ "$(dd if="$mnt/file" iflag=direct status=none)" = kept ]
  barrier read
fi
barrier finished
