#!/usr/bin/env bash
# Debian's rpc.mountd, preloaded, hands out the kernel's file handles over TCP, UDP and RDMA. Its
# access control sees the caller's address and reserved port on each.
. ctest/support/lib.sh
cd "$TMPDIR"

modprobe nfsd
mount -t nfsd nfsd /proc/fs/nfsd
mount -t tmpfs tmpfs /var/lib/nfs
touch /var/lib/nfs/{etab,rmtab}
mkdir /run/{ours,theirs}
mount -t tmpfs tmpfs /run/ours
mount -t tmpfs tmpfs /run/theirs
exportfs -i -o ro,secure,fsid=7 "$TEST_HOST:/run/ours" 192.0.2.7:/run/theirs

preloaded() { LD_PRELOAD=$LIBRDMARPC RDMARPC_LOG=info "$@" 2>>log; }

RDMARPC_TRANSPORT=auto LD_PRELOAD=$LIBRDMARPC rpc.mountd --foreground &
await_service 100005 3

"$BIN/tools/mounter" tcp "$TEST_HOST" /run/ours >expected
contains expected '^status 0, handle [0-9a-f]{16}'
for nettype in udp tcp; do
  preloaded "$BIN/tools/mounter" $nettype "$TEST_HOST" /run/ours | diff expected -
done
contains log 'client of .*: rdma'
preloaded "$BIN/tools/mounter" tcp "$TEST_HOST" /run/theirs >refused
contains refused '^status 13,'
preloaded showmount --all "$TEST_HOST" >mounts
contains mounts "^$TEST_HOST:/run/ours$"
