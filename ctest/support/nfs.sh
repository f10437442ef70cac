# shellcheck shell=bash
# For tests with Linux's NFS client and server. $served is exported, and mounted on $mnt.
served=/run/served mnt=/run/mnt
mkdir "$served" "$mnt"
example_options=vers=3,proto=rdma,port=20049,mountport=2049,mountproto=tcp,nolock,noacl
aliases=()
modprobe -a nfsv3 rpcrdma
dmesg --clear

# A mount that outlives its server would keep the sandbox from ending.
leave_nfs() {
  local point
  for point in $(findmnt -rno TARGET -t nfs,nfs4 || true); do umount -if "$point" || umount -il "$point"; done
  printf 'address del %s/24 dev lab0\n' "${aliases[@]}" | head -n ${#aliases[@]} | ip -batch -
  if [ -e /proc/fs/nfsd/threads ]; then rpc.nfsd 0; fi
}
trap leave_nfs EXIT

# serve_example CLIENT [OPTION...]: the example, preloaded. It daemonizes once it has its transports.
serve_example() {
  RDMARPC_LISTEN=20049 LD_PRELOAD=$LIBRDMARPC "$BIN/examples/nfs/nfs-server" -d "${@:2}" "$served" "$1"
}

example_pid() {
  ss -Hltnp sport = 2049 | grep -oPm1 'pid=\K\d+'
}

# add_aliases COUNT: more addresses of this host, in $aliases, until the script ends. Linux makes one
# connection for each address of a server. They are secondary, so calls still come from $LAB_IP.
add_aliases() {
  mapfile -t aliases < <(seq -f "${LAB_IP%.*}.%g" 101 $((100 + $1)))
  printf 'address add %s/24 dev lab0\n' "${aliases[@]}" | ip -batch -
}

# mount_example HOST [OPTIONS]
mount_example() {
  mount -t nfs -o "$example_options,${2:-}" "$1:/" "$mnt"
}

# mount_softly ADDRESS DIRECTORY [OPTIONS]: a server that cannot reply then fails the test and does
# not hang it. Without mount.nfs, which is slow to start in a guest, and tries again for minutes.
mount_softly() {
  mount -in -t nfs -o "$example_options,addr=$1,soft,timeo=300,${3:-}" "$1:/" "$2"
}

# serve_kernel RPC.NFSD-OPTION...: Linux's server, until the script ends.
serve_kernel() {
  modprobe nfsd
  mount -t tmpfs tmpfs /var/lib/nfs
  mkdir /var/lib/nfs/v4recovery
  touch /var/lib/nfs/{etab,rmtab}
  mount -t tmpfs tmpfs "$served"
  mount -t nfsd nfsd /proc/fs/nfsd
  echo $((1 << 20)) >/proc/fs/nfsd/max_block_size
  exportfs -o rw,no_root_squash,insecure,no_subtree_check,fsid=0 "*:$served"
  rpc.mountd
  rpc.nfsd "$@" 4
}

# What is read next comes from the server. Other files stay cached, as a guest reads them slowly.
remount() {
  local source options
  read -r source options < <(findmnt -no SOURCE,FS-OPTIONS "$mnt")
  umount "$mnt"
  mount -i -t nfs -o "$options" "$source" "$mnt"
}

# Odd sizes at odd offsets, on both sides of what travels inline, and the longest symbolic link.
odd_transfers() {
  local size target
  head -c 1100000 /dev/urandom >"$TMPDIR/random"
  for size in 1 3 3901 4095 4097 65533 1048575 1048579; do
    dd if="$TMPDIR/random" of="$mnt/odd" bs=$size count=1 seek=$((size / 3 + 1)) \
      oflag=direct,seek_bytes conv=notrunc status=none
    dd if="$mnt/odd" bs=$size count=1 skip=$((size / 3 + 1)) iflag=direct,skip_bytes status=none |
      cmp - <(head -c $size "$TMPDIR/random")
  done
  for size in 1001 4095; do
    printf -v target '%0*d' $size 7
    ln -s "$target" "$mnt/link$size"
  done
  remount
  for size in 1001 4095; do
    printf -v target '%0*d' $size 7
    [ "$(readlink "$mnt/link$size")" = "$target" ]
  done
}

# mounts_connected_once COUNT: there are that many mounts on RDMA, and none had to connect again.
mounts_connected_once() {
  local counts
  counts=$(awk '$1 == "xprt:" && $2 == "rdma" { printf "%s ", $5 }' /proc/self/mountstats)
  [[ $counts =~ ^(1 ){$1}$ ]] || fail "$1 mounts should each have connected once, not: $counts"
}

# The connections that the listener on port 20049 has accepted, and still has.
accepted_connections() {
  rdma resource show cm_id | grep -Ec 'state CONNECT .*src-addr [0-9.]+:20049 ' || true
}

# kernel_logged_no_error [EXPECTED-REGEX]
# shellcheck disable=SC2120
kernel_logged_no_error() {
  if dmesg | grep -Ei 'rpc|nfs|rdma|rxe|siw' | grep -Evi "NFSD: |registered|idmap|id_resolver|changed security contexts${1:+|$1}"; then
    fail "the kernel logged that"
  fi
}

# tshark does not put every reply back together from its chunks, not even those of Linux's server,
# and then calls it malformed. The tests compare the data of those instead.
capture_is_well_formed() {
  capture_lacks '_ws.malformed && !(rpc.msgtyp == 1 && (rpcordma.writes_count > 0 || rpcordma.reply_count > 0))'
}
