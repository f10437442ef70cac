# shellcheck shell=bash
# A client and a server on OpenSSL, through Python's ssl, each talk to ours as RFC 9289 says.
. ctest/support/lib.sh
. ctest/support/tls.sh
cd "$TMPDIR"

cat >peer.py <<'PYTHON'
import os, socket, ssl, struct, sys
role, port, certificates = sys.argv[1], int(sys.argv[2]), sys.argv[3]
PROGRAM, AUTH_TLS, ECHO = 0x20000099, 7, 1
def words(*values): return struct.pack(f">{len(values)}I", *values)
def send(stream, message): stream.sendall(words(1 << 31 | len(message)) + message)
def take(stream, count):
    data = b""
    while len(data) < count:
        data += stream.recv(count - len(data)) or sys.exit(role == "client")
    return data
def receive(stream):
    [mark] = struct.unpack(">I", take(stream, 4))
    return take(stream, mark & ~(1 << 31)) + (b"" if mark >> 31 else receive(stream))
def call(stream, procedure, flavour=0, arguments=b""):
    send(stream, words(9, 0, 2, PROGRAM, 1, procedure, flavour, 0, 0, 0) + arguments)
    return receive(stream)[8:]
CONSENT = words(0, 0, 8) + b"STARTTLS" + words(0)

context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if role == "client" else ssl.PROTOCOL_TLS_SERVER)
own = f"{certificates}/{'alice' if role == 'client' else 'server'}"
context.load_cert_chain(f"{own}.pem", f"{own}.key")
context.load_verify_locations(f"{certificates}/ca.pem")
context.verify_mode = ssl.CERT_REQUIRED
context.set_alpn_protocols(["sunrpc"])

def probed():
    plain = socket.create_connection(("localhost", port))
    assert call(plain, 0) == words(1, 1, 5) and call(plain, ECHO, AUTH_TLS) == words(1, 1, 1)
    assert call(plain, 0, AUTH_TLS) == CONSENT
    return plain

if role == "client":
    stream = context.wrap_socket(probed(), server_hostname="localhost")
    assert (stream.version(), stream.selected_alpn_protocol()) == ("TLSv1.3", "sunrpc")
    assert call(stream, 0, AUTH_TLS) == words(1, 1, 1)
    for size in 0, 100, 16384, 3 << 20:
        blob = words(1, size) + os.urandom(size) + words(2)
        assert call(stream, ECHO, 0, blob) == words(0, 0, 0, 0) + blob
    stream.unwrap()
    for fault, spoil in ("ALPN alert", lambda: context.set_alpn_protocols(["h2"])), (
        "version alert", lambda: setattr(context, "maximum_version", ssl.TLSVersion.TLSv1_2)):
        spoil()
        try:
            context.wrap_socket(probed(), server_hostname="localhost")
            sys.exit(f"no {fault}")
        except ssl.SSLError as error:
            print(error)
else:
    plain, _ = socket.create_server(("127.0.0.1", port)).accept()
    probe = receive(plain)
    assert probe[4:] == words(0, 2, PROGRAM, 1, 0, AUTH_TLS, 0, 0, 0)
    send(plain, probe[:4] + words(1) + CONSENT)
    stream = context.wrap_socket(plain, server_side=True)
    print(stream.version(), stream.selected_alpn_protocol(), stream.getpeercert()["subject"], stream.cipher()[0], flush=True)
    while message := receive(stream):
        is_ours = message[12:16] == words(PROGRAM)
        send(stream, message[:4] + words(1, 0, 0, 0) + (words(0) + message[40:] if is_ours else words(1)))
PYTHON

with_tls require server unshare --user env LD_PRELOAD="$LIBRDMARPC" "$BIN/tools/direct" serve 7000 >log &
eventually eval "ss -Hltn 'sport = 7000' | grep -q ."
port=7000
for suite in TLS_AES_128_GCM_SHA256 TLS_AES_256_GCM_SHA384 TLS_CHACHA20_POLY1305_SHA256; do
  printf '%s\n' 'openssl_conf = a' '[a]' 'ssl_conf = b' '[b]' 'system_default = c' '[c]' "Ciphersuites = $suite" >openssl.cnf
  OPENSSL_CONF=openssl.cnf python3 peer.py client 7000 "$certificates"
  port=$((port + 1))
  OPENSSL_CONF=openssl.cnf python3 peer.py server $port "$certificates" >seen &
  eventually eval "ss -Hltn 'sport = $port' | grep -q ."
  with_tls require alice unshare --user env LD_PRELOAD="$LIBRDMARPC" "$BIN/tools/direct" call 127.0.0.1 $port some-text >out
  wait $!
  contains seen "^TLSv1.3 sunrpc .*alice.* $suite$"
  contains out '^tcp: '
done
