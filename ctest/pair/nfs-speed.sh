# shellcheck shell=bash
# A short `make bench-nfs`. No speed is judged here.
. ctest/support/lib.sh

bench/nfs 4 1 >"$TMPDIR/out"
[ "$LAB_HOST" = 1 ] || contains "$TMPDIR/out" '^direct read( +[0-9.]+){3}$'
