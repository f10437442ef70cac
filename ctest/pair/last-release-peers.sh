# shellcheck shell=bash
# In `auto`, the last release and today's library call each other on TCP between two RDMA hosts.
. ctest/support/last-release.sh

if [ "$LAB_HOST" = 1 ]; then ours=$release_library; else ours=$LIBRDMARPC; fi
LD_PRELOAD=$ours "$BIN/tools/ledger" serve &
await_service $((0x20000099)) 1 "$LAB_PEER"

LD_PRELOAD=$ours "$BIN/tools/ledger" sizes "$LAB_PEER" 0 5001 100003 1048577 >"$TMPDIR/out"
contains "$TMPDIR/out" '^tcp after 0 fail-overs: the server does not run rdmarpc'
capture_lacks infiniband
barrier finished
