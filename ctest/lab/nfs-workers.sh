# shellcheck shell=bash
# The NFS example serves with workers, while Linux reads, writes, lists and renames all at once.
. ctest/support/lib.sh
. ctest/support/nfs.sh

threads() { grep -oP '^Threads:\s*\K\d+' "/proc/$(example_pid)/status"; }

# Pieces of an odd size, so that no two readers or writers have a page in common.
piece=200001 pieces=10
for n in {0..3}; do head -c $((piece * pieces)) /dev/urandom >"$TMPDIR/data$n"; done
mkdir "$served"/{here,listed}
cp "$TMPDIR"/data? "$served/here"
seq -f 'an-entry-with-a-long-name-%04g' 300 >"$TMPDIR/names"
(cd "$served/listed" && xargs touch <"$TMPDIR/names")

RDMARPC_THREADS=4 serve_example "$LAB_IP"
mount_example "$LAB_IP" lookupcache=none
packets=$(rdma_counter sent_pkts)

# From a descriptor, because the file's directory is being renamed.
reader() {
  dd bs=$piece iflag=direct status=none | cmp "$TMPDIR/data$1"
}

# A file of its own, which it reads back, and a quarter of one that all writers share.
writer() {
  dd if="$TMPDIR/data$1" of="$mnt/own$1" bs=$piece oflag=direct status=none
  dd if="$TMPDIR/data$1" of="$mnt/common" bs=$piece seek=$(($1 * pieces)) oflag=direct conv=notrunc status=none
  reader "$1" <"$mnt/own$1"
}

lister() {
  for _ in {1..3}; do
    touch "$mnt/listed" # so that the client asks again
    find "$mnt/listed" -type f -printf '%f\n' | sort | cmp "$TMPDIR/names"
  done
}

# Each rename makes the server find the readers' files again.
renamer() {
  until [ -e "$TMPDIR/finished" ]; do
    mv "$mnt/here" "$mnt/there"
    mv "$mnt/there" "$mnt/here"
  done
}

jobs=()
for n in {0..3}; do
  exec {file}<"$mnt/here/data$n"
  reader "$n" <&$file &
  jobs+=($!)
  exec {file}<&-
done
renamer &
renaming=$!
for n in {0..3}; do
  writer "$n" &
  jobs+=($!)
done
lister
for job in "${jobs[@]}"; do wait "$job"; done
touch "$TMPDIR/finished"
wait $renaming

for n in {0..3}; do cmp "$TMPDIR/data$n" "$served/own$n"; done
cat "$TMPDIR"/data? | cmp "$served/common"
cmp "$served/common" "$mnt/common"
(($(threads) >= 4)) || fail "the server has only $(threads) threads"
(($(rdma_counter sent_pkts) - packets > $(packets_for $((16 * piece * pieces))))) || fail "RDMA did not carry the data"
umount "$mnt"
kernel_logged_no_error
