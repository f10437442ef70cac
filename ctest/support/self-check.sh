# shellcheck shell=bash
# For the tests of `rdmarpc check` in the lab. They go on in a directory that anyone may write.
. ctest/support/lib.sh
cp "${LIBRDMARPC%/*}/rdmarpc" "$TMPDIR"
cd "$TMPDIR"
chmod 777 .

# check_with KIBIBYTES ARGUMENT...: the command, as an ordinary user with that much locked memory.
check_with() {
  prlimit --memlock=$(($1 << 10)) setpriv --reuid 65534 --regid 65534 --clear-groups \
    ./rdmarpc check "${@:2}"
}

# passes ARGUMENT...: with 8 MiB every step passes, and the device has carried the large calls.
passes() {
  local before packets
  before=$(rdma_counter sent_pkts)
  check_with 8192 "$@" | tee out
  packets=$(($(rdma_counter sent_pkts) - before))
  ((packets >= $(packets_for $((24 << 20))))) || fail "the device sent only $packets packets"
  contains out '^2[46] passed, 0 failed, 0 not run$'
  contains out "^ok +address and route +$TEST_SERVER by ${LAB_DEVICE}0"
  contains out '^Small round trip +[0-9.]+ [mu]s +[0-9.]+ [mu]s$'
  contains out '^1 MiB replies +[0-9.]+ MB/s +[0-9.]+ MB/s$'
  contains out 'figures are from a software device'
  contains out '^ok +large replies .* RDMA Write, through standing buffers'
  contains out '^ok +rdma_buf_alloc memory .* through a registration'
}
