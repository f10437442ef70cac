# shellcheck shell=bash
# The layer of ctest/adapters reports each broken rule, and each adapter's quirks are in force.
# also-on: siw
. ctest/support/lib.sh

export TEST_ADAPTER_LOG=$TMPDIR/violations

# try ADAPTER CASE
try() {
  : >"$TEST_ADAPTER_LOG"
  TEST_ADAPTER=$1 LD_PRELOAD=$BIN/adapters.so "$BIN/tools/adapter-rules" "$2"
}

# breaks ADAPTER CASE REGEX
breaks() {
  refuses try "$1" "$2" 2>"$TMPDIR/errors"
  contains "$TMPDIR/errors" "^adapter $1: $3"
  contains "$TEST_ADAPTER_LOG" "^adapter $1: $3"
}

# shows ADAPTER CASE [OUTPUT]
shows() {
  local output
  output=$(try "$1" "$2") || fail "$2 on $1"
  [ "$output" = "${3:-}" ] || fail "$2 on $1 gave '$output', not '${3:-}'"
}

# The rules that do not depend on the device are tried once, on the faster.
if [ "$LAB_DEVICE" = siw ]; then
  breaks irdma send_depth 'send-depth: all 4 slots'
  breaks irdma receive_depth 'receive-depth: all 4 slots'
  breaks irdma overrun 'overrun: 5 requests'
  breaks irdma stale_key key:
  breaks irdma other_domain domain:
  breaks irdma past_the_end range:
  breaks qedr read_only_receive 'access: .*LOCAL_WRITE'
  breaks qedr local_sink 'access: .*REMOTE_WRITE'
  breaks qedr two_elements elements:
  breaks qedr inline_too_long 'inline: 33 bytes'
  breaks qedr short_write 'short-write: 32 bytes'
  breaks qedr early_deregistration deregistration:
  breaks cxgb4 scattered_read elements:
  breaks erdma grant_too_many 'credits: a reply grants 3'
  breaks erdma call_without_credit 'credits: .* 1 granted'
  breaks erdma call_without_receive 'credits: .* 0 receives'
  breaks mlx5 lawful 'setup: .*LAB_DEVICE=rxe'
  try erdma inherited_pair
  contains "$TEST_ADAPTER_LOG" owner:

  shows erdma lawful
  shows erdma inline_96
  shows erdma no_receive
  shows irdma limits 'windows not advertised, not made; inline 101; elements 6, 1; reads 127'
  shows cxgb4 limits 'windows not advertised, not made; inline 280; elements 4, 1; reads 32'
  shows qedr limits 'windows not advertised, not made; inline 128; elements 4, 1; reads 32'
  shows erdma limits 'windows not advertised, not made; inline 96; elements 1, 1; reads 128'
  shows erdma rings '28 KiB'
  shows cxgb4 rings '0 KiB'
  exit
fi

breaks mlx5 read_only_sink 'access: .*LOCAL_WRITE'
breaks mlx5 bind_without_right 'access: .*MW_BIND'
breaks mlx5 no_receive no-receive:
breaks hns inline_96 'inline: 96 bytes, of 32'
breaks mana inline_96 key:
breaks mana inline_reused buffer:

shows mlx5 lawful
shows mlx5 local_sink
shows mlx5 inline_reused
shows mlx5 flush 'flushed at once'
shows mana flush 'flushed after the event'
shows mlx5 limits 'windows advertised, made; inline 300; elements 30, 30; reads 16'
shows bnxt_re limits 'windows advertised, not made; inline 96; elements 6, 6; reads 126'
shows hns limits 'windows advertised, not made; inline 32; elements 32, 32; reads 128'
shows mana limits 'windows not advertised, not made; inline 300; elements 15, 15; reads 4'
shows mlx5 rings '52 KiB'
shows bnxt_re rings '52 KiB'
TEST_PAGE_SIZE=65536 shows mlx5 rings '128 KiB'
TEST_PAGE_SIZE=65536 shows mana rings '384 KiB'
TEST_PAGE_SIZE=65536 shows mlx5 registrations 2
shows efa no_connections
