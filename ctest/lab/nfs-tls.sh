# shellcheck shell=bash
# Linux mounts the preloaded NFS example with xprtsec=tls and mtls. time-limit: 400
. ctest/support/lib.sh
. ctest/support/nfs.sh
. ctest/support/tls.sh
example_options=vers=3,proto=tcp,port=2049,mountport=2049,mountproto=tcp,nolock,noacl

modprobe tls
# tlshd refuses a key that others can read.
install -m 600 "$certificates/alice.key" "$TMPDIR"
printf '%s\n' '[authenticate.client]' "x509.truststore=$certificates/ca.pem" "x509.certificate=$certificates/alice.pem" \
  "x509.private_key=$TMPDIR/alice.key" >"$TMPDIR/tlshd.conf"
"$BIN/tlshd/run" -s -c "$TMPDIR/tlshd.conf" &
head -c 5000001 /dev/urandom >"$TMPDIR/original"

# serve MODE AUTHORITY
serve() {
  RDMARPC_TLS=$1 RDMARPC_TLS_CERT=$certificates/server.pem RDMARPC_TLS_KEY=$certificates/server.key RDMARPC_TLS_CA=$2 \
    RDMARPC_LOG=info LD_PRELOAD=$LIBRDMARPC "$BIN/examples/nfs/nfs-server" "$served" "$LAB_IP" 2>"$TMPDIR/log" &
  server=$!
  eventually example_pid
}

# Linux's MOUNT client has no TLS, so version 3 needs a server that allows plain calls.
for security in tls mtls; do
  serve allow "$([ $security = tls ] || echo "$certificates/ca.pem")"
  eventually mount_softly "$LAB_IP" "$mnt" xprtsec=$security
  cp "$TMPDIR/original" "$mnt/$security"
  cmp "$TMPDIR/original" "$served/$security"
  dd if="$mnt/$security" bs=1M iflag=direct status=none | cmp "$TMPDIR/original"
  odd_transfers
  "${LIBRDMARPC%/*}/rdmarpc" stat $server | tee "$TMPDIR/rows"
  contains "$TMPDIR/rows" 'tcp .*TLS 1.3'
  contains "$TMPDIR/log" "TLS 1.3 .*\\($([ $security = tls ] && echo no certificate || echo CN=alice)\\)"
  umount "$mnt"
  kill $server
  wait $server || true
  rm -r "${served:?}"/*
done
kernel_logged_no_error
