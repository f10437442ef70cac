# shellcheck shell=bash
# `rdmarpc check` passes on the lab's device, and says what to change when it cannot. also-on: siw
. ctest/support/self-check.sh
TEST_SERVER=$LAB_IP

passes --tos 8
grep -qF "Kernel: $(uname -r) " rdmarpc-check.txt
contains rdmarpc-check.txt "^  Port ${LAB_DEVICE}0/1: ACTIVE, .*\\(software\\), firmware .*lab0 \\(MTU 9000\\)"
contains rdmarpc-check.txt "^  Limits of ${LAB_DEVICE}0: .*max_qp_wr [1-9]"
contains rdmarpc-check.txt '^  Locked memory: 8 MiB$'
contains rdmarpc-check.txt '^  Settings: .*RDMARPC_TOS=8'
contains rdmarpc-check.txt '^ok +standard RPC-over-RDMA'
contains rdmarpc-check.txt '^ok +tuning +relaxed ordering accepted, ECE options absent .* [1-9][0-9]* completion vectors'
if [ "$LAB_DEVICE" = siw ]; then
  contains rdmarpc-check.txt '^ok +memory windows +absent .*does without'
  contains rdmarpc-check.txt '^ok +Send With Invalidate +the provider took it.*library uses that'
else
  contains rdmarpc-check.txt '^ok +memory windows +one of type 2 was bound .*does not use that'
  contains rdmarpc-check.txt '^ok +Send With Invalidate +the server took one .*library uses that'
  contains rdmarpc-check.txt '^ok +shared receive queue +.*last-WQE event; the library uses that'
  cp "$BIN/adapters.so" .
  TEST_ADAPTER=bnxt_re LD_PRELOAD=$PWD/adapters.so check_with 8192 --report bnxt_re >out
  contains bnxt_re '^ok +memory windows +absent \(ibv_alloc_mw'
  contains bnxt_re '^ok +Send With Invalidate +absent \(ibv_post_send'
  contains bnxt_re '^ok +shared receive queue +absent \(no last-WQE event'
fi

refuses check_with 64 --report low >out
contains low '^ok +device'
contains low '^FAILED +locked memory +the limit is 64 KiB'
contains low 'To do: Raise the locked-memory limit to 8 MiB'
contains low '^not run +large calls +needs more locked memory'

refuses check_with 8192 --device absent0 >out
contains out "^FAILED +device +RDMARPC_DEVICE rules out ${LAB_DEVICE}0"
contains out 'To do: Set RDMARPC_DEVICE to a device'

refuses check_with 8192 --interfaces lo >out
contains out 'To do: Set RDMARPC_INTERFACES'
