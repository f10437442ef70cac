# shellcheck shell=bash
# What real adapters and their hosts do differently, on the simulated device.
. ctest/support/lib.sh

export TEST_ADAPTER=mlx5 TEST_ADAPTER_LOG=$TMPDIR/violations TEST_SETUP=plain
install -m 666 /dev/null "$TEST_ADAPTER_LOG"

ctest/simulated/run env LD_PRELOAD="$BIN/adapters.so $BIN/simulated.so" "$BIN/tools/adapter-quirks"
refuses grep . "$TEST_ADAPTER_LOG"

# An older libibverbs: a copy of the library asks for the newer functions by names that none has.
newer='get_device_index|is_fork_initialized'
LC_ALL=C sed -E "s/ibv_($newer)/old_\1/g" "$LIBRDMARPC" >"$TMPDIR/old.so"
refuses cmp -s "$LIBRDMARPC" "$TMPDIR/old.so"
TEST_CASE=sent_in_place LD_PRELOAD=$TMPDIR/old.so ctest/simulated/run "$BIN/rpc/own_memory"
