# shellcheck shell=bash
# The last release's ctest/rpc programs pass on today's library, on shm. time-limit: 400
. ctest/support/last-release.sh

RDMARPC_TRANSPORT=shm release_tests "$release"/ctest/rpc/*.c
