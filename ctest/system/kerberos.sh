#!/usr/bin/env bash
# RPCSEC_GSS with a real KDC: each pairing with libtirpc, then what only two preloaded peers can do.
. ctest/support/kerberos.sh

# A libtirpc server may refuse a context because of an earlier client's, so each gets a new one.
afresh() {
  "$KERBEROS" restart udp
  # libtirpc maps every principal to nobody.
  "$@" | sed 's/ is [0-9:]* / /'
}

# transcript CLIENT. libtirpc can sign or encrypt only what fits in its buffer.
transcript() {
  local service
  for service in 1 2 3; do
    afresh "$1" echo udp $service 0 1 5001
    afresh "$1" echo tcp $service 0 1 5001 $((service == 1 ? 1048576 : 60000)) 7
    afresh "$1" authgss tcp $service
  done
  afresh "$1" refusal tcp
  afresh "$1" lock tcp
}

pairings() {
  local client
  for client in "$KERBEROS" ours; do
    transcript "$client" >"$TMPDIR/transcript"
    diff -u "$TMPDIR/expected" "$TMPDIR/transcript"
  done
}

start_realm
start_server
transcript "$KERBEROS" >"$TMPDIR/expected"
contains "$TMPDIR/expected" '^daemon@EXAMPLE.TEST to echo@server.test by kerberos_v5, service 3'
pairings

for threads in 0 4; do
  start_server LD_PRELOAD="$LIBRDMARPC" RDMARPC_THREADS=$threads
  pairings
  over tcp
  over shm
  [ "$(ours change-service tcp | grep -o 'service .' | xargs)" = 'service 1 service 2 service 3' ]
done

start_server LD_PRELOAD="$LIBRDMARPC"
ours guards udp 3
ours refresh udp 2
ours asynchronous-refresh udp 2
ours notification tcp 2

# A failure names its cause.
KRB5CCNAME=$TMPDIR/none KRB5_CLIENT_KTNAME=$TMPDIR/none refuses ours echo tcp 2>"$TMPDIR/log"
contains "$TMPDIR/log" 'no context: RPC: Authentication error .*No Kerberos credentials'
rm "$KRB5_KTNAME"
kadmin.local ktadd -k "$KRB5_KTNAME" echo/server.test >/dev/null
refuses ours echo tcp 2>"$TMPDIR/log"
contains "$TMPDIR/log" 'no context: RPC: Authentication error .*the server says'

# The server takes up its new key as soon as a client has a ticket for it.
rm "$KRB5CCNAME"
ours echo tcp 3 100
