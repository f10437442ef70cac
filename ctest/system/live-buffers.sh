# shellcheck shell=bash
# rdma_buf_free searches trees and walks no list: among 40 times as many live buffers, it takes less than
# half as many instructions again.
. ctest/support/lib.sh

instructions() {
  LD_PRELOAD=$LIBRDMARPC valgrind -q --tool=callgrind --instr-atstart=no --vgdb=no \
    --callgrind-out-file="$TMPDIR/counts" "$BIN/tools/live-buffers" "$@"
  grep -oP '^totals: \K[1-9]\d*' "$TMPDIR/counts"
}

# Blocks that share a region, and blocks that have their own.
for size in 4096 16384; do
  few=$(instructions 500 $size) many=$(instructions 20000 $size)
  echo "$size bytes: $few instructions among few, and $many among many"
  ((2 * many < 3 * few)) || fail "the cost grows with the live buffers"
done
