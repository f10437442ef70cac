# shellcheck shell=bash
# What real adapters and their hosts do differently, on the simulated device.
. ctest/support/lib.sh

export TEST_ADAPTER=mlx5 TEST_ADAPTER_LOG=$TMPDIR/violations TEST_SETUP=plain
install -m 666 /dev/null "$TEST_ADAPTER_LOG"

ctest/simulated/run env LD_PRELOAD="$BIN/adapters.so $BIN/simulated.so" "$BIN/tools/adapter-quirks"
refuses grep . "$TEST_ADAPTER_LOG"
