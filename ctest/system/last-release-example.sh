# shellcheck shell=bash
# The last release's file example, built each way, passes that release's test on today's library.
. ctest/support/last-release.sh

use_todays_library "$release_bin"/examples/{relinked,zerocopy}/file-{client,server}
cd "$release"
BIN=$release_bin bash ctest/system/example-pairings.sh
