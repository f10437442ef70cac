# shellcheck shell=bash
# For tests against the last release, which scripts/test builds for a script that sources this file.
. ctest/support/lib.sh

release=$PWD/target/last-release
release_library=$release/target/$PROFILE/librdmarpc.so release_bin=$release/target/$PROFILE/c
refuses cmp -s "$release_library" "$LIBRDMARPC"

# device_sends PACKETS COMMAND...: the lab's device must send at least so many meanwhile.
device_sends() {
  local before
  before=$(rdma_counter sent_pkts)
  "${@:2}"
  (($(rdma_counter sent_pkts) - before >= $1)) || fail "RDMA did not carry the data of: ${*:2}"
}

# use_todays_library PROGRAM...: from here on the release's programs load it in place of their own.
use_todays_library() {
  local program
  export LD_LIBRARY_PATH=${LIBRDMARPC%/*}
  for program; do
    [[ $(ldd "$program") == *"=> $LD_LIBRARY_PATH/librdmarpc.so.0 "* ]] ||
      fail "$program does not load today's library"
  done
}

# release_tests SOURCE...: runs the release's programs, each in a sandbox, and names all that fail.
release_tests() {
  local source program failed=() sandbox=(scripts/sandbox) limit=120
  if [ -n "${LAB_IP:-}" ]; then sandbox+=(--keep-network) limit=240; fi
  for source; do
    source=${source#"$release/ctest/"}
    program=$release_bin/${source%.c}
    echo "$SECONDS s: $source"
    use_todays_library "$program"
    "${sandbox[@]}" timeout -k 5 $limit "$program" || failed+=("$source")
  done
  [ ${#failed[@]} = 0 ] || fail "the last release's ${failed[*]}"
}
