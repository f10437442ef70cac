# shellcheck shell=bash
# The last release and today's library call each other over verbs. time-limit: 600
. ctest/support/last-release.sh

# The longest call and reply alone are 8,192 packets of 4 KiB. The server names its transport,
# because on one host a client in `auto` would otherwise get shared memory.
for transport in auto rdma; do
  for workers in 0 4; do
    in_both_directions device_sends 8192 two_versions rdma $workers $transport rdma
  done
done
