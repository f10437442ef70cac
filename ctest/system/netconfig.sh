#!/usr/bin/env bash
# /etc/netconfig works as people edit it, and a broken one is blamed by line.
. ctest/support/lib.sh
cd "$TMPDIR"

cat >plain <<'END'
udp tpi_clts v inet udp - -
tcp tpi_cots_ord v inet tcp - -
udp6 tpi_clts v inet6 udp - -
tcp6 tpi_cots_ord v inet6 tcp - -
local tpi_cots_ord - loopback - - -
END
cp plain netconfig
mount --bind netconfig /etc/netconfig
"$BIN/tools/netconfig" >expected
contains expected '^4 transports'

run() { LD_PRELOAD=$LIBRDMARPC "$BIN/tools/netconfig" >out 2>err; }

# with COMMAND...: runs on the file as that filter changes it.
with() {
  "$@" <plain >netconfig
  run
}

harmless() {
  with "$@" || fail "after $*: $(cat err)"
  diff expected out || fail "after $*"
  [ ! -s err ] || fail "after $*: $(cat err)"
}

harmless cat
harmless tr ' ' '\t'
harmless sed 's/ / \t  /g; s/^/  /; s/$/ /'
harmless sed 's/$/\r/'
harmless tr '\n' '\r'
harmless sed 's/^/# a comment\n\n \t\n  # another\n/; s/$/ # and one more/'
harmless sed '1s/^/\xef\xbb\xbf# caf\xe9\n/'
harmless sed "1i #$(printf '%5000s' '')x"
harmless head -c -1
harmless tr '[:lower:]' '[:upper:]'

with grep -v inet6
diff <(grep -v inet6 expected | sed 's/^4 /2 /') out
with sed '/inet6/s/^/#/'
contains out '^2 transports'

# A bad line that is not needed does no harm.
harmless sed '1a oops'
RDMARPC_LOG=error run
contains err '/etc/netconfig line 2: expected 7 fields'

broken() {
  refuses with sed "$1"
  contains err "^getnetconfigent: .*/etc/netconfig line $2"
  contains err "^clnt_create: .*/etc/netconfig line $2"
}

broken '2s/tpi_cots_ord/tpi_cost_ord/' '2: semantics "tpi_cost_ord" is not'
broken '2s/ v / visible /; 1s/^/# first\n/' '3: flags "visible" are not'
broken '2s/ - -$//' '2: expected 7 fields .* found 5'
broken '2s/tpi_/\x1b[2J/' '2: semantics "\\x1b\[2Jcots_ord"'

# With no usable line at all, every way in blames the first.
for edit in 's/tpi_/tli_/' 's/ /,/g' 's/./&\x00/g'; do
  refuses with sed "$edit"
  for function in getnetconfigent getnetconfig getnetpath clnt_create clnttcp_create svc_create rpcb_gettime rpc_call; do
    contains err "^$function: .*/etc/netconfig line 1"
  done
done

refuses with true
contains err '^clnt_create: RPC: Unknown protocol.*/etc/netconfig has no entries'
contains err '^getnetconfigent: .*/etc/netconfig has no entries'
mount -t tmpfs tmpfs /etc
refuses run
contains err '^clnt_create: .*Netconfig database not found: /etc/netconfig'
