# shellcheck shell=bash
# Linux mounts the NFS example on another host, whose device's limits are lowered, over IPv4 and IPv6.
# also-on: siw
. ctest/support/lib.sh
. ctest/support/nfs.sh

ip -6 address replace "2001:db8::$LAB_HOST/64" dev lab0 nodad
if [ "$LAB_HOST" = 1 ]; then
  mkdir "$served/many"
  touch "$served"/many/{1..500}
  serve_example "$LAB_PEER"
  barrier serving-4
  barrier finished-4
  kill "$(example_pid)"
  export RDMARPC_DEVICE=${LAB_DEVICE}0 RDMARPC_DEVICE_LIMITS=inline=0,reads=1,queue=4,transfer=65536,windows=0
  rm "$served"/link*
  eventually serve_example 2001:db8::2
  barrier serving-6
else
  barrier serving-4
  mount_example "$LAB_PEER"
  cp -a examples "$mnt/examples"
  odd_transfers
  diff -r examples "$mnt/examples"
  [ "$(find "$mnt/many" -type f | wc -l)" = 500 ]
  umount "$mnt"
  barrier finished-4
  barrier serving-6
  mount_example '[2001:db8::1]' proto=rdma6,mountproto=tcp6
  odd_transfers
  umount "$mnt"
  capture_has 'ip && rpcordma.writes_count > 0 && rpcordma.msg_type == 0 && nfs.procedure_v3 == 6'
  capture_has 'ipv6 && rpcordma.reads_count > 0'
  capture_is_well_formed
  capture_lacks 'rpcordma.msg_type == 4'
fi
barrier finished
ip -6 address delete "2001:db8::$LAB_HOST/64" dev lab0
kernel_logged_no_error
