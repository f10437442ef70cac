# shellcheck shell=bash
# The last release and today's library call each other over shared memory. time-limit: 240
. ctest/support/last-release.sh

for transport in auto shm; do
  for workers in 0 4; do
    in_both_directions two_versions shm $workers $transport $transport
  done
done
