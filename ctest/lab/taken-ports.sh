# shellcheck shell=bash
# Listeners and clients find a port although TCP has most of them, which matters on iWARP.
# also-on: siw
. ctest/support/devices.sh

range=/proc/sys/net/ipv4/ip_local_port_range
usual=$(<$range)
trap 'echo "$usual" >$range' EXIT
ledger serve &
await_service $LEDGER 1
echo 61000 61099 >$range
for _ in {1..70}; do
  # shellcheck disable=SC2034 # The connection only has to stay open.
  exec {held}<>"/dev/tcp/$LAB_IP/111"
done
before=$(rdma_counter sent_pkts)
for _ in {1..5}; do answers "$LAB_IP"; done
(($(rdma_counter sent_pkts) > before))
