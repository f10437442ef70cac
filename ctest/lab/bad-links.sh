# shellcheck shell=bash
# Bad clients on verbs, played by $BIN/rust-tests. The one left out belongs to the other fabric.
. ctest/support/lib.sh
. ctest/support/bad-links.sh

RDMARPC_TRANSPORT=rdma bad_links strangers
