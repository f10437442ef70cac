# shellcheck shell=bash
# The verbs fabric on the simulated device: counts that no emulated guest is quick enough for, and the
# RPC tests on lean links.
# time-limit: 240
. ctest/support/lib.sh

# A connection over loopback gets no RDMA.
export RDMARPC_TRANSPORT=rdma TEST_HOST=192.0.2.1
ip address add $TEST_HOST dev lo
simulated() { TEST_FABRIC=$(mktemp -u) LD_PRELOAD=$BIN/simulated.so "$@"; }

for test in asynchronous workers; do
  RDMARPC_DEVICE_LIMITS=lean=1 simulated "$BIN/rpc/$test"
done

unset RDMARPC_TRANSPORT
rows=(simulated-{exposures,links-memory,{client,server}-doorbells})
bench/run --output "$TMPDIR" --rounds 1 "${rows[@]}" >"$TMPDIR/out"
for row in "${rows[@]}"; do contains "$TMPDIR/out" "^\| .$row. .*\| met"; done
