# shellcheck shell=bash
# The unmodified file example, with no setting, moves 64 MiB each way between two hosts over RDMA:
# preloaded, and relinked. Host 1 serves. time-limit: 600
. ctest/support/file-example.sh
size=$((64 << 20))
original=$TMPDIR/original
# Both hosts make the same bytes, in which no block repeats.
head -c 1048573 "$LIBRDMARPC" >"$TMPDIR/piece"
for _ in {0..64}; do echo "$TMPDIR/piece"; done | xargs cat >"$original"
truncate -s $size "$original"

# carried COUNTER BEFORE: a packet holds 4 KiB. The first calls cross on TCP, during the upgrade.
carried() {
  local packets=$(($(rdma_counter "$1") - $2))
  ((packets * 4096 >= size * 3 / 4)) || fail "$1 rose by only $packets"
}

for way in preloaded relinked; do
  if [ "$LAB_HOST" = 1 ]; then start_server $way; fi
  barrier "$way-serving"
  if [ "$LAB_HOST" = 2 ]; then
    before=$(rdma_counter sent_pkts)
    client $way "$LAB_PEER" put "$original" $way
    carried sent_pkts "$before"
    before=$(rdma_counter rcvd_pkts)
    client $way "$LAB_PEER" get $way "$TMPDIR/$way"
    carried rcvd_pkts "$before"
    cmp "$original" "$TMPDIR/$way"
  fi
  barrier "$way-copied"
  if [ "$LAB_HOST" = 1 ]; then
    cmp "$original" "$served/$way"
    stop_server
  fi
done

capture_has "rpcordma && rpc.msgtyp == 0 && rpc.program == $FILE_PROG"
capture_has 'rpcordma && rpc.msgtyp == 1'
capture_lacks _ws.malformed
barrier finished
