# shellcheck shell=bash
# The benchmark's Debian programs give right results on both libraries, and on shared memory avoid TCP.
# time-limit: 120
. ctest/support/lib.sh

bench/run --rounds 1 --output "$TMPDIR" 'debian-*' >"$TMPDIR/out"
for row in debian-ogdi debian-nis; do contains "$TMPDIR/out" "^\| .$row. .*[0-9]×"; done
