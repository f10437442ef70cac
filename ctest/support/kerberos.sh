# shellcheck shell=bash
# A Kerberos realm on loopback with a real KDC, and the server of ctest/tools/kerberos.c.
. ctest/support/lib.sh

KERBEROS=$BIN/tools/kerberos
PROGRAM=$((0x20002203))
export KRB5_CONFIG=$TMPDIR/krb5.conf KRB5_KDC_PROFILE=$TMPDIR/krb5.conf KRB5RCACHEDIR=$TMPDIR
export KRB5_KTNAME=$TMPDIR/server.keytab KRB5_CLIENT_KTNAME=$TMPDIR/client.keytab
export KRB5CCNAME=$TMPDIR/tickets

start_realm() {
  cat >"$KRB5_CONFIG" <<END
[libdefaults]
  default_realm = EXAMPLE.TEST
  dns_lookup_kdc = false
  dns_canonicalize_hostname = false
[realms]
  EXAMPLE.TEST = {
    kdc = 127.0.0.1:88
    kdc_listen = 127.0.0.1:88
    kdc_tcp_listen = 127.0.0.1:88
    database_name = $TMPDIR/principals
    key_stash_file = $TMPDIR/stash
  }
[domain_realm]
  server.test = EXAMPLE.TEST
END
  kdb5_util create -s -P only-for-this-test >/dev/null
  kadmin.local >/dev/null 2>&1 <<END
addprinc -randkey echo/server.test
addprinc -randkey daemon
ktadd -k $KRB5_KTNAME echo/server.test
ktadd -k $KRB5_CLIENT_KTNAME daemon
END
  krb5kdc
}

# start_server [SETTING...]: replaces the running one.
start_server() {
  if [ -n "${server:-}" ]; then
    kill -- "-$server"
    wait "$server" || true
    for version in 1 2 3; do rpcinfo -d "$PROGRAM" $version; done
  fi
  setsid env "$@" "$KERBEROS" serve &
  server=$!
  await_service "$PROGRAM" 3
}

# ours ARGUMENT...: the client, preloaded.
ours() {
  LD_PRELOAD=$LIBRDMARPC "$KERBEROS" "$@"
}

# over TRANSPORT: every service, with small and large data, between two preloaded programs.
over() {
  local service
  for service in 1 2 3; do
    RDMARPC_TRANSPORT=$1 RDMARPC_LOG=info ours echo tcp $service 0 1 5001 1048576 1048579 7 \
      >"$TMPDIR/log" 2>&1 || fail "service $service over $1: $(<"$TMPDIR/log")"
    contains "$TMPDIR/log" "^daemon@EXAMPLE.TEST is 1:1 .* service $service,"
    [ "$1" = tcp ] || contains "$TMPDIR/log" "client of .*: $1 "
    RDMARPC_TRANSPORT=$1 ours file tcp $service
  done
  RDMARPC_TRANSPORT=$1 ours guards tcp 2
  RDMARPC_TRANSPORT=$1 ours threads tcp 3
  RDMARPC_TRANSPORT=$1 ours overlap tcp
}
