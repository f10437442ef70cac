# shellcheck shell=bash
# A short `make soak`, over verbs.
LD_PRELOAD=$LIBRDMARPC exec "$BIN/tools/soak" 1000 20
