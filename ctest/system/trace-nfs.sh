# shellcheck shell=bash
# Wireshark decodes a trace of NFS and finds no fault in it, however long the messages are.
. ctest/support/lib.sh
cd "$TMPDIR"
mkdir served
head -c 1M /dev/urandom >served/file
sizes=(100 5000 65400 65536 1048576)

# transfer HOST SIZE...: reads and writes the file with each size.
transfer() {
  python3 - "$@" <<'PYTHON'
import itertools, socket, struct, sys
stream = socket.create_connection((sys.argv[1], 2049)).makefile("rwb")
xids, data = itertools.count(1), open("served/file", "rb").read()
def opaque(bytes): return struct.pack(">I", len(bytes)) + bytes + b"\0" * (-len(bytes) % 4)
def call(program, procedure, arguments):
    message = struct.pack(">10I", next(xids), 0, 2, program, 3, procedure, 0, 0, 0, 0) + arguments
    stream.write(struct.pack(">I", 1 << 31 | len(message)) + message)
    stream.flush()
    reply, mark = b"", 0
    while not mark >> 31:
        [mark] = struct.unpack(">I", stream.read(4))
        reply += stream.read(mark & ~(1 << 31))
    assert reply[8:28] == bytes(20), reply[:28]
    return reply[28:]
file = call(100003, 3, call(100005, 1, opaque(b"/"))[:20] + opaque(b"file"))[:20]
for size in map(int, sys.argv[2:]):
    read = call(100003, 6, file + struct.pack(">QI", 0, size))
    assert read[88:] == struct.pack(">II", size, size == len(data)) + opaque(data[:size])
    call(100003, 7, file + struct.pack(">QII", 0, size, 0) + opaque(data[:size]))
PYTHON
}

# On libtirpc the example reads by pread.
"$BIN/examples/nfs/nfs-server" served 127.0.0.1 &
eventually transfer 127.0.0.1 "${sizes[@]}" 2>/dev/null
kill $!
wait $! || true

for host in 127.0.0.1 ::1; do
  LD_PRELOAD=$LIBRDMARPC "$BIN/examples/nfs/nfs-server" served $host &
  server=$!
  eventually transfer $host 2>/dev/null
  rm -f said
  "${LIBRDMARPC%/*}/rdmarpc" trace --count $((4 + 4 * ${#sizes[@]})) --write trace.pcap $server 2>said &
  eventually grep -qs Tracing said
  transfer $host "${sizes[@]}"
  wait $!
  kill $server
  wait $server || true
  tshark -n -r trace.pcap -T fields -E separator=, -E occurrence=f -e rpc.msgtyp -e nfs.procedure_v3 -e nfs.count3 \
    -e _ws.malformed -e _ws.expert.message >seen 2>/dev/null
  refuses grep -v ',,$' seen
  for size in "${sizes[@]}"; do
    for message in {0,1},{6,7}; do contains seen "^$message,$size,,$"; done
  done
done
