#!/usr/bin/env bash
# Debian's rpc.statd and sm-notify: a host is watched, restarts, and the lock manager is told.
. ctest/support/pairings.sh

scenario() {
  private /var/lib/nfs
  mkdir /var/lib/nfs/{sm,sm.bak}
  printf '127.0.0.1 localhost\n127.0.0.2 peer.example\n' >hosts
  mount --bind hosts /etc/hosts
  server rpc.statd --foreground --no-notify --port 4000 >&2 &
  await_service 100024 1

  for nettype in tcp udp; do
    # The peer has a record of this host, and so tells it of its restart.
    mkdir -p peer/{sm,sm.bak}
    echo "0100007f 000186b5 00000001 00000010 $(printf '%032d' 0) localhost peer.example" >peer/sm/localhost
    client "$BIN/tools/lock-manager" $nettype peer.example \
      "ls /var/lib/nfs/sm && sm-notify -d -f -n -P $PWD/peer -v peer.example 2>notify.log"
    echo "still watched: $(ls /var/lib/nfs/sm)"
  done

  # Its signal handler unregisters it.
  kill "$(</run/rpc.statd.pid)"
  wait
  fails rpcinfo -T tcp 127.0.0.1 100024 1
}

in_all_pairings "$@"
contains "$TMPDIR/stock" '^peer.example$'
contains "$TMPDIR/stock" '^peer.example restarted, with a cookie$'
contains "$TMPDIR/stock" '^still watched: $'
contains "$TMPDIR/stock" 'Program not registered'
