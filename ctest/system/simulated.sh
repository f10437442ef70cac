# shellcheck shell=bash
# The verbs fabric on the simulated device: counts that no emulated guest is quick enough for, and the
# RPC tests on lean links.
# time-limit: 240
. ctest/support/lib.sh

for test in asynchronous workers; do
  RDMARPC_DEVICE_LIMITS=lean=1 ctest/simulated/run "$BIN/rpc/$test"
done

rows=(simulated-{exposures,file-copies,links-memory,{client,server}-doorbells})
bench/run --output "$TMPDIR" --rounds 1 "${rows[@]}" >"$TMPDIR/out"
for row in "${rows[@]}"; do contains "$TMPDIR/out" "^\| .$row. .*\| met"; done
