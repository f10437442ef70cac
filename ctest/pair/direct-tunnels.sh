# shellcheck shell=bash
# What WireGuard, IPsec, MACsec, a TLS tunnel or kernel TLS protects never reaches the cable in the
# clear, while a plain connection between the same hosts gets RDMA. time-limit: 600
. ctest/support/direct.sh

trap 'ip xfrm policy flush; ip xfrm state flush; ip link delete wg0; ip link delete sec0; ip -6 address flush lab0 scope global' EXIT
modprobe -a wireguard macsec esp4 esp6 xfrm_user gcm ghash-generic ctr seqiv tls
serve 7000
serve 7001 tls
serve 7002
RDMARPC_INDIRECT=any serve 7003
together

echo "Plain"
gets_rdma "$LAB_PEER" 7000 plain-text
capture_has 'infiniband && frame contains "plain-text"'

echo "WireGuard"
wg genkey | tee "$TMPDIR/key" | wg pubkey >"$TEST_SHARED/key.$LAB_HOST"
together
ip link add wg0 type wireguard
wg set wg0 listen-port 51820 private-key "$TMPDIR/key" \
  peer "$(<"$TEST_SHARED/key.$((3 - LAB_HOST))")" endpoint "$LAB_PEER:51820" allowed-ips 198.51.100.0/24
on_interface wg0 198.51.100
stays_on_tcp 'wg0, which is of kind wireguard' 198.51.100.1 7000 under-wireguard
for transport in rdma rsocket; do
  RDMARPC_TRANSPORT=$transport gets '^failed: .*wireguard' 198.51.100.1 7000 under-wireguard
done
RDMARPC_INDIRECT=any gets '^tcp: .*at the server, .*wireguard' 198.51.100.1 7000 under-wireguard
RDMARPC_INDIRECT=nat gets '^tcp: .*wireguard' 198.51.100.1 7003 under-wireguard
RDMARPC_INDIRECT=any gets_rdma 198.51.100.1 7003 by-request
capture_has wg

echo "MACsec, under a VLAN"
ip link add link lab0 sec0 type macsec encrypt on
ip macsec add sec0 tx sa 0 pn 1 on key 01 "$(printf '%032d' 1)"
ip macsec add sec0 rx port 1 address 52:54:00:00:00:0$((3 - LAB_HOST))
ip macsec add sec0 rx port 1 address 52:54:00:00:00:0$((3 - LAB_HOST)) sa 0 pn 1 on key 01 "$(printf '%032d' 1)"
ip link set sec0 up
ip link add link sec0 sec0.5 type vlan id 5
on_interface sec0.5 203.0.113
stays_on_tcp 'sec0.5 over sec0, which is of kind macsec' 203.0.113.1 7000 under-macsec
capture_has macsec

echo "A TLS tunnel"
echo "user:$(printf '%032d' 1)" >"$TMPDIR/secrets"
if is_server; then
  route=("accept = $LAB_IP:7443" "connect = 127.0.0.1:7000")
else
  route=("client = yes" "accept = 127.0.0.1:7443" "connect = $LAB_PEER:7443")
fi
printf '%s\n' 'foreground = quiet' 'pid =' '[rpc]' 'ciphers = PSK' "PSKsecrets = $TMPDIR/secrets" "${route[@]}" >"$TMPDIR/stunnel"
stunnel4 "$TMPDIR/stunnel" &
eventually eval "ss -Hltn 'sport = 7443' | grep -q ."
together
stays_on_tcp 'a proxy, a tunnel or NAT' 127.0.0.1 7443 under-stunnel
RDMARPC_TRANSPORT=rdma gets '^failed: .*loopback' 127.0.0.1 7443 under-stunnel
capture_has 'tcp.port == 7443 && tcp.len > 1000'

echo "Kernel TLS"
stays_on_tcp 'kernel TLS' "$LAB_PEER" 7001 under-kernel-tls tls

# protect OWN PEER: only the port 7002, so that RDMA between the same addresses would be in the clear.
protect() {
  local key=(proto esp spi 7 mode transport aead 'rfc4106(gcm(aes))' "0x$(printf '%040d' 1)" 128) ports=(dport sport)
  if is_server; then ports=(sport dport); fi
  ip xfrm state add src "$1" dst "$2" "${key[@]}"
  ip xfrm state add src "$2" dst "$1" "${key[@]}"
  together
  ip xfrm policy add src "$1" dst "$2" proto tcp "${ports[0]}" 7002 dir out tmpl proto esp mode transport
  ip xfrm policy add src "$2" dst "$1" proto tcp "${ports[1]}" 7002 dir in tmpl proto esp mode transport
  together
}

echo "IPsec, which begins while a connection has a link"
last_says() { tail -n 1 "$TMPDIR/running" | grep -Eq "$1"; }
if ! is_server; then
  direct call "$LAB_PEER" 7002 before-ipsec 0 >"$TMPDIR/running" 2>/dev/null &
  eventually last_says '^rdma: '
fi
together
protect "$LAB_IP" "$LAB_PEER"
is_server || eventually last_says '^tcp: .*IPsec: its MTU is 8966'
stat_says() { "${LIBRDMARPC%/*}/rdmarpc" stat >"$out" && grep -Eq "$1" "$out"; }
eventually stat_says 'tcp .*IPsec'
together
stays_on_tcp IPsec "$LAB_PEER" 7002 under-ipsec
gets_rdma "$LAB_PEER" 7000 plain-text
capture_has esp

echo "IPsec over IPv6"
ip address add "2001:db8::$LAB_HOST/64" dev lab0 nodad
protect "2001:db8::$LAB_HOST" "2001:db8::$((3 - LAB_HOST))"
stays_on_tcp IPsec 2001:db8::1 7002 under-ipsec
gets_rdma 2001:db8::1 7000 plain-text
together

echo "IPsec ends"
ip xfrm policy flush
is_server || eventually last_says '^rdma: '
together
