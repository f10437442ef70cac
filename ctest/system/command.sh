# shellcheck shell=bash
# `rdmarpc run`, `ping` and `stat`, on the file example, and `rdmarpc check` without a device.
. ctest/support/file-example.sh
PATH=${LIBRDMARPC%/*}:$PATH
cd "$TMPDIR"

# holds PID EXPRESSION: Python over `p`, the process in a report, and `c`, its connections.
holds() {
  rdmarpc stat --json "$1" | python3 -c 'import json, sys
[p] = json.load(sys.stdin); c = p["connections"]
sys.exit(None if eval(sys.argv[1]) else f"not so in {p}")' "$2"
}

# shellcheck disable=SC2016 # the inner shell expands them
LD_PRELOAD=libm.so.6 rdmarpc run --threads 3 sh -c 'echo "$RDMARPC_THREADS $LD_PRELOAD $1"' - --log >out
contains out '^3 /.*/librdmarpc.so:libm.so.6 --log$'
[ "$(rdmarpc run sh -c 'exit 7' || echo $?)" = 7 ]
[ "$(rdmarpc run ./absent 2>out || echo $?)" = 127 ]
contains out 'cannot run ./absent'
echo 'int main(void) { return 0; }' | cc -fsanitize=address -x c - -o with-asan
# The sanitizer of GCC 12 cannot start where addresses are as random as newer kernels make them.
ASAN_OPTIONS=detect_leaks=0 setarch -R rdmarpc run ./with-asan

# without_device ARGUMENT...: `rdmarpc check`, with any devices of this machine hidden.
without_device() {
  unshare --mount sh -c 'mount -t tmpfs none /sys/class && exec rdmarpc check "$@"' - "$@"
}
refuses without_device >out
contains out '^FAILED +device +no RDMA device'
contains out "To do: Load the adapter's driver"
contains out '^not run +large replies +needs a device'
grep -qF "Kernel: $(uname -r) " rdmarpc-check.txt
refuses without_device --report absent/report 2>out
contains out 'cannot write absent/report'
refuses without_device "$TEST_HOST" >out
contains out 'To do: Start .rdmarpc check --serve'
refuses without_device --serve --wait 1 >/dev/null 2>out
contains out 'no client came in time'

# serve_check: a server side on port 4000, as $side.
serve_check() {
  rm -f side
  without_device --serve --port 4000 >side 2>&1 &
  side=$!
  eventually grep -q Waiting side
}

# A stray connection is not the one client, and the server's text reaches the report as text.
RDMARPC_NOTE=$'\e[2J\nok' serve_check
echo 'GET /' >"/dev/tcp/$TEST_HOST/4000"
refuses without_device --port 4000 --report both "$TEST_HOST" >out
contains both '^FAILED +device \(server\) +no RDMA device'
contains both '^  Settings: RDMARPC_NOTE=\\u\{1b\}\[2J\\nok$'
refuses wait $side

# The server side bounds sizes, addresses and the number of requests.
serve_check
exec 3<>"/dev/tcp/$TEST_HOST/4000"
printf '%s\n' '{"check":1}' '{"start":"rpc","len":99999999,"streams":0}' \
  '{"start":"rpc","len":1,"streams":3}' '{"start":"bare","len":1,"address":"127.0.0.1"}' >&3
head -n 4 <&3 >out
contains out 'len must be a number up to'
contains out 'streams must be a number up to 2'
contains out 'not one of the server.s RDMA addresses'
for _ in {4..64}; do echo '{}'; done >&3
refuses wait $side
exec 3>&-
contains side 'too many steps'

start_server stock
rdmarpc ping "$TEST_HOST" $FILE_PROG 1 >out
contains out '^Transport: tcp \(the server does not run rdmarpc\)'
refuses rdmarpc stat $server 2>out
contains out 'start it with .rdmarpc run'
stop_server
refuses rdmarpc ping "$TEST_HOST" $FILE_PROG 1 2>out
contains out 'not registered'
rdmarpc ping -c 5 "$TEST_HOST" portmapper 2 >out
contains out 'rpcbind are never upgraded'

rdmarpc run "$BIN/examples/stock/file-server" "$served" &
server=$!
eventually rpcinfo -T udp "$TEST_HOST" $FILE_PROG 1
refuses rdmarpc stat $server 2>out
contains out 'has served no connection'
rdmarpc ping -c 100 --transport tcp "$TEST_HOST" $FILE_PROG 1 >out
eventually holds $server 'c == [] and p["calls"] == 101 and p["counters"]["connections"] == 0'
rdmarpc ping -c 100 "$TEST_HOST" 0x20000f11 1 >out
contains out '^Transport: shm \(the server is on this host\)'
contains out '^Latency: median [0-9.]+ [mu]s, .*\(100 calls\)'

rdmarpc ping -c 100000000 --poll never "$TEST_HOST" $FILE_PROG 1 &
pinger=$!
busy='c[0]["transport"] == "shm" and c[0]["calls_per_second"] > 0 and c[0]["latency_ns"] > 0'
eventually holds $server "len(c) == 1 and c[0]['role'] == 'server' and $busy"
eventually holds $pinger "c[0]['role'] == 'client' and p['counters']['upgrades'] == 1 and $busy"
rdmarpc stat --interval 0.05 --count 2 >out
[ "$(grep -Ec '^server +127.0.0.1:[0-9]+ +shm .* the client is on this host$' out)" = 2 ]
contains out "^rdmarpc \\(pid $pinger\\)"
kill $pinger
eventually holds $server 'c == []'

# A user namespace of its own makes the command a stranger to the server.
refuses unshare --user rdmarpc stat $server 2>out
contains out 'not yours'
refuses rdmarpc stat 4000000 2>out
contains out 'does not exist'

# A child has rows of its own, and no way to its parent's.
mkfifo orders
LD_PRELOAD=$LIBRDMARPC "$BIN/tools/fork-and-call" "$TEST_HOST" $FILE_PROG <orders >pids &
exec 3>orders
eventually test -s pids
read -r parent child <pids
holds "$parent" '[row["calls"] for row in c] == [10]'
holds "$child" '[row["calls"] for row in c] == [5] and p["counters"]["connections"] == 1'
[ "$(find "/proc/$child/fd" -lname '*rdmarpc-stat*' | wc -l) $(grep -c rdmarpc-stat "/proc/$child/maps")" = '1 1' ]

# It goes on calling after it has closed the board's descriptor, which only real root gets round.
echo >&3
eventually grep -q closed pids
if holds "$child" '[row["calls"] for row in c] == [10]' 2>out; then exit; fi
contains out 'has closed the library.s descriptor'
