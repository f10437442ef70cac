# shellcheck shell=bash
# Small calls over shared memory cost no allocation and no system call, in auto and by name.
. ctest/support/lib.sh

export RDMARPC_POLL=always
LD_PRELOAD=$LIBRDMARPC "$BIN/tools/steady"
RDMARPC_TRANSPORT=shm LD_PRELOAD=$LIBRDMARPC "$BIN/tools/steady"
