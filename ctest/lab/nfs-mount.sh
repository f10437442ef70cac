# shellcheck shell=bash
# Linux mounts the preloaded NFS example over RDMA. time-limit: 400
# also-on: siw
. ctest/support/lib.sh
. ctest/support/nfs.sh

step() { echo "$SECONDS s: $*"; }

serve_example "$LAB_IP"
mount_example "$LAB_IP"
packets=$(rdma_counter sent_pkts)

step "a source tree and a 64 MiB file, buffered and direct"
big=$TMPDIR/big
head -c 1048573 /dev/urandom >"$TMPDIR/block"
for _ in {0..64}; do echo "$TMPDIR/block"; done | xargs cat >"$big"
truncate -s 64M "$big"
cp -a src "$TMPDIR/src"
cp -a "$TMPDIR/src" "$mnt/src"
cp "$big" "$mnt/buffered"
dd if="$big" of="$mnt/direct" bs=4M oflag=direct status=none
remount
diff -r "$TMPDIR/src" "$mnt/src"
copied() { "${LIBRDMARPC%/*}/rdmarpc" stat --json "$(example_pid)" | grep -oP '"copied_bytes": *\K\d+'; }
before=$(copied)
cmp "$big" "$mnt/direct"
dd if="$mnt/buffered" bs=4M iflag=direct status=none | cmp "$big"
(($(copied) - before < 1 << 20)) || fail "the server copied what it read"
(($(rdma_counter sent_pkts) - packets > $(packets_for $((4 * 64 << 20))))) || fail "RDMA did not carry the data"
rm "$mnt/direct"

step "odd sizes and offsets, and long links"
odd_transfers

step "5,000 entries"
mkdir "$served/many"
seq -f 'an-entry-with-a-long-name-%04g' 5000 >"$TMPDIR/names"
(cd "$served/many" && xargs touch <"$TMPDIR/names")
find "$mnt/many" -type f -printf '%f\n' | sort | cmp "$TMPDIR/names"

step "8 writers"
writers=()
for writer in {1..8}; do
  dd if="$big" of="$mnt/writer$writer" bs=500001 skip="$writer" count=4 oflag=direct status=none &
  writers+=($!)
done
for writer in {1..8}; do
  wait "${writers[writer - 1]}"
  cmp -i $((writer * 500001)):0 -n $((4 * 500001)) "$big" "$served/writer$writer"
done
kernel_logged_no_error

step "a restart in the middle of a copy"
exec 3<"$mnt/src/lib.rs"
dd if="$big" of="$mnt/interrupted" bs=256K count=64 oflag=direct status=none &
copy=$!
eventually test -s "$served/interrupted"
kill -KILL "$(example_pid)"
eventually serve_example "$LAB_IP" 3<&-
wait $copy
cmp -n 16M "$big" "$served/interrupted"
cmp "$TMPDIR/src/lib.rs" - <&3
exec 3<&-
umount "$mnt"
step "done"
