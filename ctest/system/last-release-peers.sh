# shellcheck shell=bash
# In `auto`, the last release and today's library call each other on TCP.
. ctest/support/last-release.sh

for workers in 0 4; do
  LD_PRELOAD=$release_library "$BIN/tools/two-versions" $workers "$LIBRDMARPC"
  LD_PRELOAD=$LIBRDMARPC "$BIN/tools/two-versions" $workers "$release_library"
done
