# shellcheck shell=bash
# Unmodified programs get TLS by settings alone, and a setting that is wrong never means "off".
. ctest/support/file-example.sh
. ctest/support/tls.sh
PATH=${LIBRDMARPC%/*}:$PATH
cd "$TMPDIR"
for _ in {1..20000}; do echo secret-payload; done >original
cp "$certificates"/{server,alice}.{pem,key} "$certificates/ca.pem" .

list() { client preloaded "$@" list . >out 2>&1; }

# as_alice SETTING...
as_alice() {
  env RDMARPC_TLS_CERT=alice.pem RDMARPC_TLS_KEY=alice.key RDMARPC_TLS_CA=ca.pem "$@" LD_PRELOAD="$LIBRDMARPC" \
    "$BIN/examples/stock/file-client" localhost list . >out 2>&1
}

# fails_with REGEX SETTING...: a client with these settings makes no call, and names the cause.
fails_with() {
  refuses as_alice RDMARPC_TLS=allow "${@:2}"
  contains out "$1"
}

works_with() { as_alice RDMARPC_TLS=require "$@" || fail "$*: $(cat out)"; }

serve() {
  RDMARPC_TLS=$1 RDMARPC_TLS_CERT=server.pem RDMARPC_TLS_KEY=server.key RDMARPC_TLS_CA=ca.pem RDMARPC_LOG=info \
    example preloaded server "$served" 2>server.log &
  server=$!
  eventually eval "rpcinfo -p | grep -q '$FILE_PROG .* tcp'"
}

echo "Every transport, and the log"
serve allow
for transport in tcp shm auto; do
  RDMARPC_LOG=info RDMARPC_TRANSPORT=$transport with_tls require alice round_trip original preloaded localhost 2>out
  contains out 'client of .*TLS 1.3 with TLS_AES_128_GCM_SHA256 \(CN=server\)'
done
contains server.log 'server for .*TLS 1.3 .*\(CN=alice\)'
round_trip original stock localhost

echo "Files as people save them"
sed 's/$/\r/' alice.pem >crlf.pem
{ printf '\xef\xbb\xbf'; sed 's/^/  /; s/$/ \n/' alice.key; } >pasted.key
{ openssl x509 -text -in ca.pem; cat alice.key; printf %s "$(<alice.pem)"; } >'all in one'
openssl ec -in alice.key -out traditional.key 2>/dev/null
works_with RDMARPC_TLS_CERT=crlf.pem RDMARPC_TLS_KEY=pasted.key 'RDMARPC_TLS= Require '
works_with 'RDMARPC_TLS_CERT=all in one' RDMARPC_TLS_KEY=
works_with RDMARPC_TLS_KEY=traditional.key RDMARPC_TLS_CA= SSL_CERT_FILE=ca.pem

echo "Faults, with a server that would take plain calls"
openssl pkey -in alice.key -aes128 -passout pass:word -out locked.key
openssl x509 -in alice.pem -outform der -out alice.der
fails_with 'absent.pem: No such file' RDMARPC_TLS_CERT=absent.pem
fails_with 'absent.pem: No such file' RDMARPC_TLS_CA=absent.pem
fails_with 'server.key: it is not the key of .*alice.pem' RDMARPC_TLS_KEY=server.key
fails_with 'locked.key: .*passphrase' RDMARPC_TLS_KEY=locked.key
fails_with 'alice.der: .*PEM' RDMARPC_TLS_CERT=alice.der
mkfifo pipe.key
fails_with 'pipe.key: it is a pipe' RDMARPC_TLS_KEY=pipe.key
openssl x509 -in ca.pem -addtrust serverAuth -out trusted.pem
fails_with 'trusted.pem: .*trust settings' RDMARPC_TLS_CA=trusted.pem
tr '\n' ' ' <alice.key >joined.key
fails_with 'joined.key: .*joined, changed or lost' RDMARPC_TLS_KEY=joined.key
refuses grep -E '[0-9]+, [0-9]+, ' out
fails_with 'must name a file' "RDMARPC_TLS_KEY=$(<alice.key)"
refuses grep -F "$(sed -n 2p alice.key)" out
fails_with '/dev/zero: it is longer than' RDMARPC_TLS_CA=/dev/zero
fails_with 'expired' "RDMARPC_TLS_CERT=$certificates/expired.pem" "RDMARPC_TLS_KEY=$certificates/expired.key"
fails_with 'not trusted' "RDMARPC_TLS_CA=$certificates/other/ca.pem"
fails_with 'RDMARPC_TLS=.*yes.*require' RDMARPC_TLS=yes
fails_with 'RDMARPC_TLS_CAFILE is not a setting' RDMARPC_TLS_CAFILE=ca.pem
fails_with 'rdmarpc_tls is not a setting' RDMARPC_TLS= rdmarpc_tls=require
fails_with 'cannot protect an rsocket' RDMARPC_TRANSPORT=rsocket
refuses with_tls allow absent list -t udp localhost
contains out 'absent.pem: No such file'
refuses with_tls require alice list 127.0.0.2
contains out 'not valid for name'
refuses with_tls require alice list -t udp localhost
contains out 'cannot protect UDP'
refuses with_tls require alice list -t rdma localhost

echo "A program that has gained privileges"
install -m 755 "$BIN/examples/relinked/file-client" privileged
refuses with_tls require alice setpriv --rgid 65534 --keep-groups ./privileged localhost list . 2>out
contains out 'gained privileges'

echo "A renewed certificate"
cp "$certificates/renewed.pem" server.pem
cp "$certificates/renewed.key" server.key
works_with RDMARPC_LOG=info
contains out CN=renewed
stop_server

echo "A server that can no longer read its key"
RDMARPC_TLS=require RDMARPC_TLS_CERT=server.pem RDMARPC_TLS_KEY=server.key \
  setpriv --bounding-set=-dac_override,-dac_read_search "$BIN/examples/relinked/file-server" "$served" &
server=$!
eventually with_tls require alice list localhost
chmod 0 server.key
works_with RDMARPC_LOG=info
chmod 644 server.key
stop_server

echo "A server that requires TLS"
for trace in off on; do
  RDMARPC_LISTEN=20049 RDMARPC_TLS_TRACE=$trace serve require
  for nettype in tcp udp; do
    refuses client stock -t $nettype localhost list . 2>out
    contains out 'too weak'
  done
  contains server.log 'cannot protect standard RPC-over-RDMA'
  with_tls require alice example preloaded client -n 1000000 localhost put original copy &
  eventually eval "rdmarpc stat $server | grep -q 'shm .*TLS 1.3 with TLS_AES_128_GCM_SHA256'"
  rdmarpc trace --count 20 --write trace.pcap $server
  kill $!
  if [ $trace = on ]; then grep -q secret-payload trace.pcap; else refuses grep -q secret-payload trace.pcap; fi
  stop_server
done
refuses with_tls allow absent timeout 10 "$BIN/examples/relinked/file-server" "$served" 2>out
contains out 'absent.pem: No such file'

echo "With TLS off, nothing is read for it"
start_server preloaded
with_tls off alice strace -f -o calls -E "LD_PRELOAD=$LIBRDMARPC" "$BIN/examples/stock/file-client" localhost list .
refuses grep -E 'open.*(\.pem|\.key|/ssl/)' calls
