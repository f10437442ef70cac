#!/usr/bin/env bash
# Every export of libtirpc is here, none is borrowed, and the manual lists them.
. ctest/support/lib.sh

scripts/exports --check "$LIBRDMARPC"

# The check can fail.
echo 'int xdr_int(void) { return 0; }' | cc -shared -x c -o "$TMPDIR/partial.so" -
refuses scripts/exports --check "$TMPDIR/partial.so" 2>"$TMPDIR/errors"
contains "$TMPDIR/errors" '^xdr_int TIRPC_0.3.0 function$'
contains "$TMPDIR/errors" '^svc_fdset TIRPC_0.3.0 128$'
