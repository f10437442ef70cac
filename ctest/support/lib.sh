# shellcheck shell=bash
# Helpers for test scripts, which run in the project's root and start with: . ctest/support/lib.sh
set -Eeuo pipefail
trap 'echo "${BASH_SOURCE[0]}:$LINENO: failed: $BASH_COMMAND" >&2' ERR

fail() {
  echo "failed: $*" >&2
  exit 1
}

# refuses COMMAND...: the command must fail. (`! COMMAND` would not stop the script.)
refuses() {
  if "$@"; then fail "this should have failed: $*"; fi
}

# contains FILE REGEX
contains() {
  grep -Eq -- "$2" "$1" || fail "no '$2' in $1, which holds: $(head -c 4000 "$1")"
}

# eventually COMMAND...: repeats the command until it succeeds, for about a minute.
eventually() {
  local end=$((SECONDS + 60))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || { "$@" || fail "this never succeeded: $*"; }
    sleep 0.05
  done
}

# await_service PROGRAM VERSION [HOST]: until rpcbind lists it and it answers on TCP.
await_service() {
  eventually rpcinfo -T tcp "${3:-$TEST_HOST}" "$1" "$2"
}

# rdma_counter sent_pkts|rcvd_pkts [DEVICE]: a counter of the lab's device. On siw it is of all devices.
rdma_counter() {
  if [ "$LAB_DEVICE" = siw ]; then
    awk -v name="$1" 'index($1, name) == 1 { sum += $2 } END { print sum }' /sys/kernel/tracing/kprobe_profile
    return
  fi
  local counters=/sys/class/infiniband/${2:-rxe0}/ports/1/hw_counters
  echo 0 >"$counters/lifespan" # else the kernel serves a cached value
  cat "$counters/$1"
}

# packets_for BYTES: the fewest packets in which the lab's device can carry them.
packets_for() {
  if [ "$LAB_DEVICE" = siw ]; then echo $(($1 >> 16)); else echo $(($1 >> 12)); fi
}

# The rest is for ctest/pair, where $LAB_HOST is 1 or 2 and $LAB_PEER is the other's address. Both
# see the directory $TEST_SHARED. A host's processes end with its script, so finish with a barrier.

# barrier NAME: returns once the other host has reached the barrier of that name.
barrier() {
  local peer=$((3 - LAB_HOST))
  : >"$TEST_SHARED/barrier.$1.$LAB_HOST"
  until [ -e "$TEST_SHARED/barrier.$1.$peer" ]; do
    if [ -e "$TEST_SHARED/ended.$peer" ] && [ ! -e "$TEST_SHARED/barrier.$1.$peer" ]; then
      fail "host $peer ended before barrier $1"
    fi
    sleep 0.2
  done
}

# capture_has FILTER, capture_lacks FILTER: what tshark must find, or not find, among the packets
# that crossed the cable during this test. The runner checks after the guests have stopped.
capture_has() { echo "has $1" >>"$TEST_SHARED/filters.$LAB_HOST"; }
capture_lacks() { echo "lacks $1" >>"$TEST_SHARED/filters.$LAB_HOST"; }
