#!/usr/bin/env bash
# RPCSEC_GSS over verbs, with a real KDC.
. ctest/support/kerberos.sh

start_realm
start_server LD_PRELOAD="$LIBRDMARPC" RDMARPC_THREADS=2
before=$(rdma_counter sent_pkts)
over rdma
(($(rdma_counter sent_pkts) > before + 1000)) || fail "the device did not carry the data"
