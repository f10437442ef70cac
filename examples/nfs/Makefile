# make               for libtirpc; LD_PRELOAD=librdmarpc.so then needs no rebuild
# make RPC=rdmarpc   the same source, relinked

RPC ?= libtirpc
RPC_CFLAGS ?= $(shell pkg-config --cflags $(RPC))
RPC_LIBS ?= $(shell pkg-config --libs $(RPC))
CFLAGS ?= -O2 -g
WARNINGS ?= -Wall -Wextra -Wno-cast-function-type
SOURCE := $(dir $(lastword $(MAKEFILE_LIST)))
GENERATED := nfs.h nfs_xdr.c nfs_svc.c
OBJECTS := server.o procedures.o export.o caller.o

nfs-server: $(OBJECTS) nfs_svc.o nfs_xdr.o
	$(CC) $(LDFLAGS) -pthread -o $@ $^ $(RPC_LIBS)

$(OBJECTS): %.o: $(SOURCE)%.c $(SOURCE)export.h $(SOURCE)caller.h nfs.h
	$(CC) $(CFLAGS) $(WARNINGS) -pthread -D_GNU_SOURCE -I. $(RPC_CFLAGS) -c -o $@ $<

nfs_%.o: nfs_%.c nfs.h
	$(CC) $(CFLAGS) $(RPC_CFLAGS) -c -o $@ $<

nfs.h: PART = -h
nfs_xdr.c: PART = -c
nfs_svc.c: PART = -m
$(GENERATED): $(SOURCE)nfs.x
	(cd $(SOURCE) && rpcgen $(PART) nfs.x) >$@

clean:
	rm -f nfs-server *.o $(GENERATED)

.PHONY: clean
.DELETE_ON_ERROR:
