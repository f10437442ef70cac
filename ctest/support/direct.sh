# shellcheck shell=bash
# For pair tests of tools/direct.c. Host 1 serves and host 2 calls, both without privileges.
. ctest/support/lib.sh
out=$TMPDIR/out steps=0

is_server() { [ "$LAB_HOST" = 1 ]; }

# Returns once the other host has come as far.
together() { barrier step-$((++steps)); }

direct() {
  exec setpriv --reuid=65534 --regid=65534 --clear-groups \
    env LD_PRELOAD="$LIBRDMARPC" RDMARPC_LOG=info "$BIN/tools/direct" "$@"
}

# serve PORT [tls]: its log is $TMPDIR/log.PORT.
serve() {
  is_server || return 0
  direct serve "$@" >"$TMPDIR/log.$1" 2>&1 &
  eventually grep -q '^serving' "$TMPDIR/log.$1"
}

# gets REGEX HOST PORT TEXT [tls|SECONDS]: a new client's last line must match.
gets() {
  is_server && return
  (direct call "${@:2}") >"$out" 2>"$TMPDIR/log" || true
  tail -n 1 "$out" | tee "$out.last"
  contains "$out.last" "$1"
}

# gets_rdma HOST PORT TEXT [SECONDS]: by the device's own count too.
gets_rdma() {
  is_server && return
  local before
  before=$(rdma_counter sent_pkts)
  gets '^rdma: ' "$@"
  (($(rdma_counter sent_pkts) - before >= 20)) || fail "the device did not carry the calls to $1"
}

# stays_on_tcp CAUSE HOST PORT TEXT [tls]: both ends name the cause, and the cable never holds the text.
stays_on_tcp() {
  gets "^tcp: .*$1" "${@:2}"
  capture_lacks "frame contains \"$4\""
  together
  if is_server; then cat "$TMPDIR"/log.* >"$out"; contains "$out" "server for .*: tcp .*$1"; fi
  is_server || contains "$TMPDIR/log" "client of .*: tcp .*$1"
}

# on_interface NAME NETWORK: gives this host the address NETWORK.$LAB_HOST/24 there.
on_interface() {
  ip address add "$2.$LAB_HOST/24" dev "$1"
  ip link set "$1" up
  together
}
