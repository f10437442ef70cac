# shellcheck shell=bash
# The last release's ctest/unit programs pass on today's library. time-limit: 400
. ctest/support/last-release.sh

release_tests "$release"/ctest/unit/*.c
