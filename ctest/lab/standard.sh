# shellcheck shell=bash
# The nettype "rdma" at both ends: as root, and as a user with the default locked memory and workers.
# also-on: siw
. ctest/support/lib.sh

cp "$LIBRDMARPC" "$BIN/tools/standard" "$TMPDIR"
run=(env LD_PRELOAD="$TMPDIR/librdmarpc.so" "$TMPDIR/standard" "$LAB_IP")
"${run[@]}"
RDMARPC_THREADS=2 prlimit --memlock=$((8 << 20)) setpriv --reuid 65534 "${run[@]}"
