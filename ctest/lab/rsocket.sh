# shellcheck shell=bash
# Asynchronous calls, shared handles and workers over rsockets.
export RDMARPC_TRANSPORT=rsocket
"$BIN/rpc/asynchronous" && "$BIN/rpc/workers"
