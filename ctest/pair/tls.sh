# shellcheck shell=bash
# Under TLS, calls of every size cross by RDMA, and the cable holds none of their bytes. Host 1 serves.
# time-limit: 400
# also-on: siw
. ctest/support/file-example.sh
. ctest/support/tls.sh
export RDMARPC_TRANSPORT=rdma
sizes=(40 3000 8100 8200 70000 1048576 5000000)

# text_of SIZE TEXT
text_of() { head -c "$1" < <(yes "$2") >"$TMPDIR/original"; }

if [ "$LAB_HOST" = 1 ]; then with_tls allow server start_server preloaded; fi
barrier serving
if [ "$LAB_HOST" = 2 ]; then
  for size in "${sizes[@]}"; do
    text_of "$size" sealed-text
    sent=$(rdma_counter sent_pkts) received=$(rdma_counter rcvd_pkts)
    with_tls require alice client preloaded "$LAB_PEER" put "$TMPDIR/original" sealed-name
    (($(rdma_counter sent_pkts) - sent > $(packets_for "$size"))) || fail "RDMA did not carry $size bytes there"
    with_tls require alice client preloaded "$LAB_PEER" get sealed-name "$TMPDIR/back"
    (($(rdma_counter rcvd_pkts) - received > $(packets_for "$size"))) || fail "RDMA did not carry $size bytes back"
    cmp "$TMPDIR/original" "$TMPDIR/back"
  done
  # The capture would have shown them.
  text_of 70000 plain-text
  client preloaded "$LAB_PEER" put "$TMPDIR/original" plain-name
fi
capture_lacks 'frame contains "sealed-"'
capture_has 'frame contains "plain-text"'
capture_has 'frame contains "STARTTLS"'
barrier finished
