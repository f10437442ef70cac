# shellcheck shell=bash
# The Rust tests of the verbs fabric: on the device as it is, and as if it were a lesser one.
. ctest/support/lib.sh

run() {
  echo "with $*"
  env "$@" "$BIN/rust-tests" --ignored --test-threads 1 fabric::verbs 2>&1 | tee "$TMPDIR/log"
  contains "$TMPDIR/log" 'test result: ok. [1-9]'
}

ip -6 address replace 2001:db8::1/64 dev lab0 nodad
run RDMARPC_DEVICE_LIMITS=
run TEST_HOST=2001:db8::1 RDMARPC_DEVICE=rxe0 RDMARPC_TOS=104 \
  RDMARPC_DEVICE_LIMITS=inline=0,reads=1,queue=4,transfer=8192,windows=0
ip -6 address delete 2001:db8::1/64 dev lab0
