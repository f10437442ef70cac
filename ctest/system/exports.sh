#!/usr/bin/env bash
# Every export of libtirpc is here, none is borrowed, and the manual lists them.
. ctest/support/lib.sh

scripts/exports --check "$LIBRDMARPC"

# The check can fail.
echo 'int xdr_int(void) { return 0; }' | cc -shared -x c -o "$TMPDIR/partial.so" -
refuses scripts/exports --check "$TMPDIR/partial.so" 2>"$TMPDIR/errors"
contains "$TMPDIR/errors" '^xdr_int TIRPC_0.3.0 function$'
contains "$TMPDIR/errors" '^svc_fdset TIRPC_0.3.0 128$'

# A program that was linked with libtirpc 1.3.8, for which this stands in.
cd "$TMPDIR"
echo 'TIRPC_1.3.7 { rpc_gss_getcred; };' >newer.map
echo 'int rpc_gss_getcred(void) { return 1; }' |
  cc -shared -Wl,--version-script=newer.map,-soname,librdmarpc.so.0 -x c -o newer.so -
echo 'int rpc_gss_getcred(void *, void *, void *, void *); int main(void) { return rpc_gss_getcred(0, 0, 0, 0); }' |
  cc -x c - -x none newer.so -o program
LD_LIBRARY_PATH=${LIBRDMARPC%/*} ./program
