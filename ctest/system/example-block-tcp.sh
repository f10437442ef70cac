# shellcheck shell=bash
export RDMARPC_TRANSPORT=tcp
. ctest/support/block-example.sh
