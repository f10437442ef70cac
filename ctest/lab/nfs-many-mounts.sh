# shellcheck shell=bash
# The NFS example, as a user with 8 MiB of locked memory, serves 32 connections from Linux that all
# move 1 MiB at a time. Together they ask for four times what it can lock.
mounts=32 blocks=2
. ctest/support/many-mounts.sh

prlimit --memlock=$((8 << 20)) setpriv --reuid 65534 --regid 65534 --clear-groups \
  env LD_PRELOAD="$TMPDIR/librdmarpc.so" RDMARPC_LISTEN=20049 ./nfs-server -d "$served" "$LAB_IP"

mount_all
packets=$(rdma_counter sent_pkts)

together write
together read_back
on_all compare

(($(rdma_counter sent_pkts) - packets >= $(packets_for $((2 * mounts * length))))) || fail "RDMA did not carry the data"
whole_calls WRITE
whole_calls READ
mounts_connected_once $mounts
umount -in "$mnt"/*
kernel_logged_no_error
