# shellcheck shell=bash
# Linux mounts a user-space NFS 4.1 server over RDMA. Its client takes the data of a large READ
# only from a Write chunk, which the library finds in the COMPOUND by itself.
. ctest/support/lib.sh
. ctest/support/nfs.sh

modprobe nfsv4
serve_kernel --port 3049
echo Y >/proc/fs/nfsd/v4_end_grace
RDMARPC_TRANSPORT=auto RDMARPC_LISTEN=20049 LD_PRELOAD=$LIBRDMARPC "$BIN/tools/nfs4-relay" 3049 &
eventually eval 'rdma resource show cm_id | grep -q "LISTEN.*:20049"'
mount -t nfs -o vers=4.1,proto=rdma,port=20049 "$LAB_IP:/" "$mnt"
odd_transfers
umount "$mnt"
kernel_logged_no_error
