RPC_CFLAGS ?= $(shell pkg-config --cflags rdmarpc)
RPC_LIBS ?= $(shell pkg-config --libs rdmarpc)
CFLAGS ?= -O2 -g
WARNINGS ?= -Wall -Wextra -Wno-cast-function-type
SOURCE := $(dir $(lastword $(MAKEFILE_LIST)))

all: block-server block-client

block-%: $(SOURCE)%.c $(SOURCE)checksum.h block_xdr.o block.h
	$(CC) $(CFLAGS) $(WARNINGS) $(LDFLAGS) -pthread -I. $(RPC_CFLAGS) -o $@ $< block_xdr.o $(RPC_LIBS)

block_xdr.o: block_xdr.c block.h
	$(CC) $(CFLAGS) $(RPC_CFLAGS) -c -o $@ $<

block.h: PART = -h
block_xdr.c: PART = -c
block.h block_xdr.c: $(SOURCE)block.x
	(cd $(SOURCE) && rpcgen $(PART) block.x) >$@

clean:
	rm -f block-server block-client block_xdr.[co] block.h

.PHONY: all clean
.DELETE_ON_ERROR:
