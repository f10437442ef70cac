# shellcheck shell=bash
# What every other pair test assumes: the guests reach each other, and the capture shows it.
. ctest/support/lib.sh

barrier ready
await_service 100000 4 "$LAB_PEER"
capture_has "rpc && ip.src == $LAB_IP"
capture_lacks infiniband
barrier finished
