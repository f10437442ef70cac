# shellcheck shell=bash
# A server with 64 MiB serves a good client among a thousand bad ones. time-limit: 120
. ctest/support/lib.sh

# Each thread's arena would reserve all of the address space.
export LD_PRELOAD=$LIBRDMARPC MALLOC_ARENA_MAX=1
for settings in RDMARPC_TRANSPORT=tcp RDMARPC_TRANSPORT=auto RDMARPC_THREADS=2; do
  echo "$SECONDS s: $settings"
  env $settings "$BIN/tools/crowd"
done
