# shellcheck shell=bash
# The last release's ctest/rpc programs pass on today's library, on tcp. time-limit: 400
. ctest/support/last-release.sh

RDMARPC_TRANSPORT=tcp release_tests "$release"/ctest/rpc/*.c
