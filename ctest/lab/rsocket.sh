# shellcheck shell=bash
# Asynchronous calls, shared handles and workers over rsockets.
export RDMARPC_TRANSPORT=rsocket
"$BIN/rpc/asynchronous" && "$BIN/rpc/workers" &&
  TEST_SETUP=plain TEST_CASE=submit_waits_for_nothing "$BIN/rpc/deadlines" &&
  TEST_SETUP=plain TEST_CASE=a_call_that_waits_for_a_named_transport_takes_no_other "$BIN/rpc/deadlines"
