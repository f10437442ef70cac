# shellcheck shell=bash
# What every other native test assumes: a network with nothing but loopback, and a fresh rpcbind.
. ctest/support/lib.sh

[ "$(ip -o route show table main)" = '' ]
await_service 100000 4
[ "$(rpcinfo | awk 'NR > 1 {print $1}' | sort -u)" = 100000 ]
