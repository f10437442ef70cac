# shellcheck shell=bash
# Small calls over shared memory cost no allocation and no system call.
RDMARPC_TRANSPORT=shm RDMARPC_POLL=always LD_PRELOAD=$LIBRDMARPC exec "$BIN/tools/steady"
