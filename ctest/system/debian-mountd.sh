#!/usr/bin/env bash
# Debian's rpc.mountd and showmount: the lists of exports and of mounts.
. ctest/support/pairings.sh

scenario() {
  private /var/lib/nfs
  mkdir -p /run/exported/{1..300}
  for directory in /run/exported/*; do
    printf '%s\t%s(ro,fsid=%s,no_subtree_check)\n' "$directory" 192.0.2.0/24 "${directory##*/}"
  done >/var/lib/nfs/etab
  echo '192.0.2.7:/run/exported/7:0x00000001' >/var/lib/nfs/rmtab
  server rpc.mountd --foreground --port 4001 >&2 &
  await_service 100005 3

  client showmount --exports 127.0.0.1
  client showmount --all 127.0.0.1
  client showmount --directories ::1
  client rpcinfo -u 127.0.0.1 100005
  client rpcinfo -T tcp6 ::1 100005
}

in_all_pairings "$@"
contains "$TMPDIR/stock" '^/run/exported/300 +192.0.2.0/24$'
contains "$TMPDIR/stock" '^192.0.2.7:/run/exported/7$'
