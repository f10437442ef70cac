# shellcheck shell=bash
# A short `make soak`. time-limit: 180
. ctest/support/lib.sh

LD_PRELOAD=$LIBRDMARPC "$BIN/tools/soak" 10000 100
