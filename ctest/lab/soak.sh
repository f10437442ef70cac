# shellcheck shell=bash
# A short `make soak`, over verbs.
LD_PRELOAD=$LIBRDMARPC exec "$BIN/tools/soak" 3000 40
