# make                          for libtirpc; LD_PRELOAD=librdmarpc.so then needs no rebuild
# make RPC=rdmarpc              the same source, relinked
# make RPC=rdmarpc ZEROCOPY=1   with the lines under #ifdef ZEROCOPY
# Run `make clean` between them.

RPC ?= libtirpc
RPC_CFLAGS ?= $(shell pkg-config --cflags $(RPC))
RPC_LIBS ?= $(shell pkg-config --libs $(RPC))
CFLAGS ?= -O2 -g
WARNINGS ?= -Wall -Wextra -Wno-cast-function-type
SOURCE := $(dir $(lastword $(MAKEFILE_LIST)))
GENERATED := file.h file_xdr.c file_clnt.c file_svc.c

all: file-server file-client

file-server: server.o file_svc.o file_xdr.o
file-client: client.o file_clnt.o file_xdr.o
file-server file-client:
	$(CC) $(LDFLAGS) -o $@ $^ $(RPC_LIBS)

server.o client.o: %.o: $(SOURCE)%.c file.h
	$(CC) $(CFLAGS) $(WARNINGS) $(if $(ZEROCOPY),-DZEROCOPY) -I. $(RPC_CFLAGS) -c -o $@ $<

file_%.o: file_%.c file.h
	$(CC) $(CFLAGS) $(RPC_CFLAGS) -c -o $@ $<

# -M makes the stubs thread-safe, so the server may run with RDMARPC_THREADS.
file.h: PART = -h
file_xdr.c: PART = -c
file_clnt.c: PART = -l
file_svc.c: PART = -m
$(GENERATED): $(SOURCE)file.x
	(cd $(SOURCE) && rpcgen -M $(PART) file.x) >$@

clean:
	rm -f file-server file-client *.o $(GENERATED)

.PHONY: all clean
.DELETE_ON_ERROR:
