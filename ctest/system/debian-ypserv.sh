#!/usr/bin/env bash
# Debian's ypserv, ypcat and yppoll. ypserv forks for each listing, and the child sends the reply.
. ctest/support/pairings.sh

scenario() {
  private /var/yp
  mkdir /var/yp/example
  echo 'host 127.0.0.1' >/var/yp/securenets
  : >/var/yp/nicknames
  printf 'one\t1\ntwo\t2\n' | /usr/lib/yp/makedbm -m master - /var/yp/example/small
  seq -f "key%g	$(printf '%0200d' 7)" 5000 | /usr/lib/yp/makedbm -m master - /var/yp/example/large
  server ypserv --foreground >&2 &
  await_service 100004 2

  local ask=(-h 127.0.0.1 -d example)
  client ypcat "${ask[@]}" -k small | sort
  for _ in 1 2 3; do client ypcat "${ask[@]}" -k large | sort | cksum; done
  client ypcat "${ask[@]}" large | wc -l
  client yppoll "${ask[@]}" small | sed 's/order number .*/an order number/'
  fails ypcat "${ask[@]}" nonesuch
  fails ypcat -h 127.0.0.1 -d elsewhere small

  # Its signal handler unregisters it.
  kill "$(</run/ypserv.pid)"
  wait
  fails rpcinfo -T tcp 127.0.0.1 100004 2
}

in_all_pairings "$@"
contains "$TMPDIR/stock" '^two 2$'
contains "$TMPDIR/stock" '^5000$'
contains "$TMPDIR/stock" 'master server is master'
contains "$TMPDIR/stock" 'Program not registered'
