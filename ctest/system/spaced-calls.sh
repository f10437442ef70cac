# shellcheck shell=bash
# A call for which both ends sleep takes no more system calls than on libtirpc. A busy machine adds
# some, so each end's cheapest such call counts.
. ctest/support/lib.sh

# trace NAME LIBRARY CLIENT-ARGUMENT...
trace() {
  local traced=(strace -f -qq -E "LD_PRELOAD=$2" -E RDMARPC_POLL=never -o) server
  "${traced[@]}" "$TMPDIR/$1.server" "$BIN/bench/rpcbench" server address=127.0.0.1 >"$TMPDIR/$1.port" &
  server=$!
  eventually test -s "$TMPDIR/$1.port"
  "${traced[@]}" "$TMPDIR/$1.client" "$BIN/bench/rpcbench" client address=127.0.0.1 work=null \
    "port=$(head -1 "$TMPDIR/$1.port")" pace=800 seconds=2 "${@:3}" >/dev/null
  pkill -P $server
  wait $server || true
}

# fewest FILE START WANTED: the fewest system calls from one START to the next, where those include WANTED.
fewest() {
  awk -v start="$2" -v wanted="$3" '
    $0 ~ start { if (found && (!least || count < least)) least = count; count = found = 0 }
    !/resumed>/ { count++; if ($0 ~ wanted) found = 1 }
    END { print least + 0 }' "$TMPDIR/$1"
}

trace stock ''
trace ours "$LIBRDMARPC" expect=shm
client=$(fewest ours.client ' clock_nanosleep' ' futex.*WAIT')
server=$(fewest ours.server ' epoll_pwait' ' futex.*WAKE')
((client > 0 && client <= $(fewest stock.client ' clock_nanosleep' ' read'))) || fail "the client makes $client"
((server > 0 && server <= $(fewest stock.server ' write' ' read'))) || fail "the server makes $server"
