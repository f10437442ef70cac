# shellcheck shell=bash
# Bad clients on shared memory, played by $BIN/rust-tests. The one left out belongs to the other fabric.
. ctest/support/lib.sh
. ctest/support/bad-links.sh

RDMARPC_TRANSPORT=shm bad_links posts_no_receives
