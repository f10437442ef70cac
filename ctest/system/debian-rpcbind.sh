#!/usr/bin/env bash
# Debian's rpcbind and rpcinfo: registering, listing, pinging, forwarding and deleting.
. ctest/support/pairings.sh

program=536873757

# The kernel picks the program's ports.
without_ports() { sed -E "/$program/ s/\.[0-9]+\.[0-9]+ / /; /$program/ s/(tcp|udp) +[0-9]+/\1/; s/ +/ /g"; }

scenario() {
  client "$BIN/tools/doubler"
  client rpcinfo | without_ports
  client rpcinfo -p 127.0.0.1 | without_ports
  client rpcinfo -s ::1
  client rpcinfo -l 127.0.0.1 $program 2 | sed -E 's/\.[0-9]+\.[0-9]+ +/ /'
  client rpcinfo -t 127.0.0.1 $program
  client rpcinfo -u 127.0.0.1 $program 3
  client rpcinfo -T tcp6 ::1 $program
  client rpcinfo -T udp6 ::1 100000 4
  client rpcinfo -a 127.0.0.1.0.111 -T tcp 100000
  client rpcinfo -a /run/rpcbind.sock -T local 100000 3
  fails rpcinfo -T tcp 127.0.0.1 $program 9
  fails rpcinfo -T udp 127.0.0.1 400999 1
  client rpcinfo -m 127.0.0.1 | grep -c 'statistics$'

  # rpcbind forwards this call, and answers when its own client hears back. rpcinfo would go on
  # listening for other hosts.
  ip link add name near type veth peer name far
  ip address add 192.0.2.1/24 broadcast + dev near
  ip link set near addrgenmode none up
  ip link set far addrgenmode none up
  client stdbuf -oL rpcinfo -b $program 2 >answers &
  eventually grep -q '^192\.0\.2\.1\.' answers

  client rpcinfo -d $program 2
  client rpcinfo -d -T udp $program 3
  client rpcinfo -s
}

in_all_pairings "$@"
contains "$TMPDIR/stock" "^program $program version 3 ready and waiting"
contains "$TMPDIR/stock" 'low version = 2, high version = 3'
contains "$TMPDIR/stock" "^ *$program +3 +tcp6,udp6,tcp "
