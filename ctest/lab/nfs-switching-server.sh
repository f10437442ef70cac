# shellcheck shell=bash
# The NFS example, as root with 8 MiB of locked memory, changes user for each call and serves 64 mounts
# from Linux. Its replies take no more RDMA Writes than when it keeps its user.
# time-limit: 480
mounts=64 blocks=1
. ctest/support/many-mounts.sh

prlimit --memlock=$((8 << 20)) env LD_PRELOAD="$BIN/switch-user.so $TMPDIR/librdmarpc.so" \
  RDMARPC_LISTEN=20049 ./nfs-server -d "$served" "$LAB_IP"

writes() { "${LIBRDMARPC%/*}/rdmarpc" stat --json "$server" | grep -oP '"writes": ?\K\d+'; }

mount_all
together write
before=$(writes)
together read_back
switching=$(($(writes) - before))
on_all compare

contains "/proc/$server/status" '^Uid:\s+0\s+65534'
whole_calls WRITE
whole_calls READ

: >/run/keep-user
before=$(writes)
on_all read_back
keeping=$(($(writes) - before))
contains "/proc/$server/status" '^Uid:\s+0\s+0'
echo "RDMA Writes: $switching, and $keeping without a change of user"
((keeping >= mounts && switching <= keeping)) || fail "the change of user costs RDMA Writes"
mounts_connected_once $mounts
umount -in "$mnt"/*
# The library learns from one refusal that it needs the capability.
refusal='rxe_reg_user_mr: returned err = -12'
(($(dmesg | grep -c "$refusal") <= 1)) || fail "the kernel logged refusal after refusal"
kernel_logged_no_error "$refusal"
