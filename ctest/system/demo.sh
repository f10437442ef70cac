# shellcheck shell=bash
# The demo copies a file of any name on both libraries, and says what carried it.
. ctest/support/lib.sh
file=$TMPDIR/$'-a "b" $c\n.bin'
head -c 3000001 /dev/urandom >"$file"

DEMO_BYTES=100000000 scripts/demo local "$file" >"$TMPDIR/out"
contains "$TMPDIR/out" '^libtirpc .* intact +tcp$'
contains "$TMPDIR/out" '^librdmarpc .* intact +shm '
contains "$TMPDIR/out" '^ratio +[0-9.]+x +[0-9.]+x$'
scripts/demo tls "$file" >"$TMPDIR/out"
contains "$TMPDIR/out" '^librdmarpc .* intact +tcp '
contains "$TMPDIR/out" '^Both used TLS 1.3 .*CN=file-server'
contains "$TMPDIR/out" '^librdmarpc .* intact +shm .*TLS 1.3'
contains "$TMPDIR/out" 'refused: .*too weak'
refuses scripts/demo local "$TMPDIR/absent" 2>"$TMPDIR/out"
contains "$TMPDIR/out" 'absent.* is not a readable file'
