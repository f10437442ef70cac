/* What librdmarpc adds to TI-RPC. Programs that use only <rpc/rpc.h> do not need this file.
 * Generated from src/capi/ext by `make header`. */

#ifndef RDMARPC_H
#define RDMARPC_H

#include <rpc/rpc.h>
#include <rpc/rpc_com.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

struct timespec;

/**
 * rpc_control request: run handlers on this many worker threads, or with 0, one at a time on the
 * thread that serves. The argument is an int *. It overrides RDMARPC_THREADS.
 */
#define RDMARPC_SVC_THREADS_SET 1380188161

/**
 * rpc_control request: store the number of worker threads in an int.
 */
#define RDMARPC_SVC_THREADS_GET 1380188162

/**
 * rpc_control request: with a nonzero int, tell clients that their calls may overlap, as a server
 * with workers does. It is for one that uses rdmarpc_svc_defer.
 */
#define RDMARPC_SVC_OVERLAP_SET 1380188163

/**
 * rpc_control request: close new connections while there are as many as an int says. 0 is no limit. It
 * overrides RDMARPC_MAX_CONNECTIONS.
 */
#define RDMARPC_SVC_MAX_CONNECTIONS_SET 1380188164

/**
 * rpc_control request: store that limit in an int.
 */
#define RDMARPC_SVC_MAX_CONNECTIONS_GET 1380188165

/**
 * rpc_control request: close a connection that has been idle for as many seconds as an int says. 0 is
 * never. It overrides RDMARPC_IDLE_TIMEOUT.
 */
#define RDMARPC_SVC_IDLE_TIMEOUT_SET 1380188166

/**
 * rpc_control request: store those seconds in an int.
 */
#define RDMARPC_SVC_IDLE_TIMEOUT_GET 1380188167

/**
 * clnt_control request: with a nonzero int, calls of several threads on the handle overlap, although
 * the server has not said that it runs them side by side. Zero withdraws that.
 */
#define RDMARPC_CLSET_OVERLAP 1380188176

/**
 * clnt_control request: store in an int whether calls on the handle overlap now, or take turns.
 */
#define RDMARPC_CLGET_OVERLAP 1380188177

/**
 * clnt_control request: with a nonzero int, the handle makes a new connection when its last has
 * ended. A call that was in flight fails with RPC_CANTRECV, and may have run.
 */
#define RDMARPC_CLSET_RECONNECT 1380188178

/**
 * clnt_control request: calls of the procedure in an rpcproc_t may run twice, so one that was in
 * flight is sent again on the new connection.
 */
#define RDMARPC_CLSET_IDEMPOTENT 1380188179

/**
 * clnt_control request: rdmarpc_submit fails with RPC_CANTSEND and EAGAIN while the handle has as many
 * unfinished calls as a u_int says. With 0 there is no limit.
 */
#define RDMARPC_CLSET_QUEUE_LIMIT 1380188180

/**
 * clnt_control request: switches reconnection on, and gives a connection up when calls have timed out
 * for as long as a struct timeval says while nothing has arrived. Zero never does. The default is 10 s.
 */
#define RDMARPC_CLSET_SILENCE 1380188181

/**
 * An event of rdmarpc_clnt_notify: the connection has ended.
 */
#define RDMARPC_DISCONNECTED 1

/**
 * An event of rdmarpc_clnt_notify: an attempt to make a new connection has failed.
 */
#define RDMARPC_UNREACHABLE 2

/**
 * An event of rdmarpc_clnt_notify: there is a new connection. Only the routine's own calls go out on
 * it until the routine has returned 0. Anything else ends it.
 */
#define RDMARPC_RECONNECTED 3

/**
 * The modes of TLS, as RDMARPC_TLS names them.
 */
#define RDMARPC_TLS_OFF 0

#define RDMARPC_TLS_ALLOW 1

#define RDMARPC_TLS_REQUIRE 2

/**
 * A call in flight. Finish or cancel every one before destroying its handle or its cl_auth.
 */
typedef struct rdmarpc_call rdmarpc_call;

/**
 * What the RDMARPC_TLS settings say, for one handle or transport. A NULL is a setting that is not set.
 */
typedef struct rdmarpc_tls {
  int mode;
  /**
   * The names of PEM files.
   */
  const char *cert;
  const char *key;
  const char *ca;
  /**
   * For a handle: what the server's certificate must be for, if not the host that the program gave.
   */
  const char *name;
} rdmarpc_tls;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Starts a call, with the arguments of clnt_call, and returns without waiting for the server.
 * The arguments have been encoded by then, but any in rdma_buf memory must stay unchanged, and
 * results must stay valid, until the call is finished. Returns NULL if the call could not be
 * started; clnt_geterr tells why.
 */
struct rdmarpc_call *rdmarpc_submit(CLIENT *client,
                                    uint32_t procedure,
                                    xdrproc_t encode,
                                    void *arguments,
                                    xdrproc_t decode,
                                    void *results,
                                    struct timeval timeout);

/**
 * Returns RPC_INPROGRESS at once if the call has neither its reply nor timed out. Otherwise it
 * acts as rdmarpc_wait.
 */
enum clnt_stat rdmarpc_poll(struct rdmarpc_call *call);

/**
 * Waits for the reply, decodes the results on this thread, frees the call, and returns what
 * clnt_call would have.
 */
enum clnt_stat rdmarpc_wait(struct rdmarpc_call *call);

/**
 * Frees the call without touching its results. The server may still run it. If the server can
 * reach the program's memory for it, waits up to half a second for the answer. NULL is ignored.
 */
void rdmarpc_cancel(struct rdmarpc_call *call);

/**
 * Has rdmarpc_completed give context, once, when the call has its reply, has failed or has timed
 * out. Finishing or cancelling the call before then withdraws that. NULL is ignored.
 */
void rdmarpc_watch(struct rdmarpc_call *call, void *context);

/**
 * Stores the contexts of up to count of the handle's watched calls that have finished, and returns
 * how many. It does not wait: rdmarpc_clnt_fd tells when to ask. Each call must still be given to
 * rdmarpc_wait or rdmarpc_cancel.
 */
size_t rdmarpc_completed(CLIENT *client, void **contexts, size_t count);

/**
 * A descriptor for an event loop: it is readable when the handle's calls should be polled, because
 * of a reply, a timeout or other work. Do not read or close it; it lasts as long as the handle.
 * Returns -1 with errno set on failure.
 */
int rdmarpc_clnt_fd(CLIENT *client);

/**
 * Allocates memory that xdr_bytes and xdr_opaque send over RDMA without a copy. Leave it unchanged
 * from when it is encoded until the call or svc_sendreply returns. It is ordinary memory on other
 * transports, and where there is no device. Returns NULL with errno ENOMEM if there is none left.
 */
void *rdma_buf_alloc(size_t size);

/**
 * Frees memory from rdma_buf_alloc, or data that xdr_bytes has allocated. NULL is ignored.
 */
void rdma_buf_free(void *buffer);

/**
 * Has XDR send items in this range of the program's own memory as it does those from
 * rdma_buf_alloc. Keep it mapped until it has been deregistered. Returns 0, or -1 with errno EINVAL
 * for an empty range, ENOMEM for one that is not mapped, or EEXIST for one that overlaps another.
 */
int rdmarpc_buf_register(void *start, size_t size);

/**
 * Undoes rdmarpc_buf_register. Returns 0, or -1 with errno EINVAL if no range has that start, or
 * EBUSY while a call or a reply is using it.
 */
int rdmarpc_buf_deregister(void *start);

/**
 * Why data at this address is copied although it goes over RDMA, or NULL if it is in a registered
 * range and no cause has been found. The text lasts until the thread asks again.
 */
const char *rdmarpc_buf_reason(const void *address);

/**
 * While on, xdr_bytes does not copy large results that came over RDMA or shared memory: where it
 * would have called malloc, it returns the memory that they arrived in. On any transport, items of
 * 4 KiB or more are then aligned for O_DIRECT. Release results with clnt_freeres, xdr_free or
 * rdma_buf_free, never with free. Returns 0, or -1 with errno EINVAL.
 */
int rdmarpc_clnt_lend(CLIENT *client, int on);

/**
 * Like rdmarpc_clnt_lend, for arguments, which svc_freeargs releases.
 * A listener passes the choice on to its later connections. NULL stands for every transport.
 */
int rdmarpc_svc_lend(SVCXPRT *xprt, int on);

/**
 * A handle whose calls go to the client of xprt, over that client's connection. Any thread may use
 * it, during the handler or after it, until clnt_destroy. Returns NULL and sets rpc_createerr if
 * xprt is not a connection.
 */
CLIENT *rdmarpc_svc_callback(SVCXPRT *xprt, uint32_t program, uint32_t version);

/**
 * Has the handle take the server's calls of this program and version, which rdmarpc_clnt_serve gives
 * to dispatch. NULL undoes that. Returns 0, or -1 with errno EINVAL if the handle has no connection.
 */
int rdmarpc_clnt_register(CLIENT *client,
                          uint32_t program,
                          uint32_t version,
                          void (*dispatch)(struct svc_req *request, SVCXPRT *xprt));

/**
 * Waits up to timeout for a call from the server, runs those that have come on this thread, and
 * returns how many. Returns -1 with errno EINVAL if no program has been registered, or ECONNRESET if
 * the connection has ended.
 */
int rdmarpc_clnt_serve(CLIENT *client,
                       struct timeval timeout);

/**
 * Keeps context for the connection of xprt, in place of any other. Unless it is NULL, closed is called
 * once with the context, when the connection has ended and its last handler has returned. Returns 0,
 * or -1 with errno EINVAL if xprt is not of a connection, or ENOTCONN if that has ended.
 */
int rdmarpc_svc_set_context(SVCXPRT *xprt,
                            void *context,
                            void (*closed)(void *context));

/**
 * The context of the connection of xprt. NULL if it has none, or once closed has been called.
 */
void *rdmarpc_svc_context(SVCXPRT *xprt);

/**
 * Has the server accept nothing new, answer the calls that it has, close its connections, and then act
 * as svc_exit does. After so many milliseconds, unless they are negative, it closes them regardless.
 * It returns at once, and is safe in a signal handler while svc_run runs.
 */
void rdmarpc_svc_drain(int milliseconds);

/**
 * Has this thread's next call on the handle time out at this time of CLOCK_MONOTONIC, whatever it is
 * waiting for then, in place of its timeout. NULL withdraws that. Returns 0, or -1 with errno EINVAL.
 */
int rdmarpc_clnt_deadline(CLIENT *client,
                          const struct timespec *deadline);

/**
 * In a handler: takes its call, to be answered later and from any thread. The result takes
 * svc_getargs, svc_sendreply and svcerr_*, which xprt then no longer does. Returns NULL with errno
 * EINVAL outside the handler of xprt, or if the call has been answered or deferred.
 */
SVCXPRT *rdmarpc_svc_defer(SVCXPRT *xprt);

/**
 * Ends a call from rdmarpc_svc_defer, answered or not. NULL is ignored. Anything else sets errno
 * to EINVAL.
 */
void rdmarpc_svc_release(SVCXPRT *xprt);

/**
 * Encodes, as xdr_bytes would, up to *size bytes of a file from an offset on: fewer at its end. They
 * are read at once, straight into the transport's memory, and *size becomes their number. It fails
 * with the errno of pread, or with EINVAL on a stream that decodes. It frees nothing.
 */
bool_t rdmarpc_xdr_file(XDR *xdrs,
                        int fd,
                        off_t offset,
                        unsigned int *size);

/**
 * Names the memory that this thread's next call on the handle decodes its first large item into. If
 * that is registered or from rdma_buf_alloc, the server writes there. Returns 0, or -1 with errno
 * EINVAL.
 */
int rdmarpc_clnt_place(CLIENT *client, const struct iovec *vector, int count);

/**
 * Has the handler of a procedure start before its large arguments have been read over RDMA. They are
 * read when it decodes them, straight into memory that is registered or from rdma_buf_alloc.
 */
void rdmarpc_svc_place(uint32_t program,
                       uint32_t version,
                       uint32_t procedure);

/**
 * Like xdr_bytes, for data that is in the first *size bytes of the vector, or is to be decoded there.
 * It fails for data that is longer than the vector, and allocates and frees nothing.
 */
bool_t rdmarpc_xdr_iovec(XDR *xdrs,
                         const struct iovec *vector,
                         int count,
                         unsigned int *size);

/**
 * Switches reconnection on, and has a thread of the library's call notify for each event of the
 * handle's connection. NULL removes the routine. Returns 0, or -1 with errno EINVAL if the handle has
 * no connection that it could make again.
 */
int rdmarpc_clnt_notify(CLIENT *client,
                        int (*notify)(CLIENT *client, int event, void *context),
                        void *context);

/**
 * Switches reconnection on, and has later attempts go to this host and port. With port 0, rpcbind is
 * asked, or for the nettype "rdma" it is 20049. Returns 0, or -1 with errno EINVAL.
 */
int rdmarpc_clnt_redirect(CLIENT *client,
                          const char *host,
                          uint16_t port);

/**
 * Like clnt_create with the nettype "rdma", but to the given port (0 is 20049), and with room for
 * replies of largest_reply bytes, headers included (0 is 1 MiB of data). A longer reply fails its
 * call, which is not made again. Returns NULL and sets rpc_createerr on failure.
 */
CLIENT *rdmarpc_clnt_create(const char *host,
                            uint16_t port,
                            uint32_t program,
                            uint32_t version,
                            size_t largest_reply);

/**
 * Lets count strings or variable-length opaque items in a procedure's results go straight into the
 * Write chunks of standard clients. gaps[i] is the number of encoded bytes before item i, from the
 * start of the results or the end of the item before. NFS needs no such call. Returns 0, or -1
 * with errno EINVAL if there are no gaps or one is not a multiple of four.
 */
int rdmarpc_svc_eligible(uint32_t program,
                         uint32_t version,
                         uint32_t procedure,
                         const uint32_t *gaps,
                         size_t count);

/**
 * What carries a handle's calls now: "rdma", "shm", "rsocket", "tcp" (also for a local socket),
 * "udp" or "raw". Returns NULL for a handle that this library did not make.
 */
const char *rdmarpc_clnt_transport(CLIENT *client);

/**
 * Why it is that transport, as one line for people to read. The handle owns the text.
 */
const char *rdmarpc_clnt_reason(CLIENT *client);

/**
 * What carried the current call of a transport, named as by rdmarpc_clnt_transport.
 */
const char *rdmarpc_svc_transport(SVCXPRT *xprt);

/**
 * A counter of this process, such as "registrations" or "copied_bytes". Returns UINT64_MAX with
 * errno EINVAL if there is none of that name.
 */
uint64_t rdmarpc_counter(const char *name);

/**
 * The name of each counter from index 0 on, and then NULL.
 */
const char *rdmarpc_counter_name(size_t index);

/**
 * Before a handle's first call: has it use TLS as tls says. Returns 0, or -1 with errno EACCES if a file
 * cannot be used, EISCONN if its socket has been used, ENOTSUP if it has no TCP stream, or EPERM if
 * RDMARPC_TLS requires more.
 */
int rdmarpc_clnt_set_tls(CLIENT *client,
                         const struct rdmarpc_tls *tls);

/**
 * Has a listener's later connections, a new connection or a UDP transport use TLS as tls says. Returns 0,
 * or -1 with errno as for rdmarpc_clnt_set_tls.
 */
int rdmarpc_svc_set_tls(SVCXPRT *xprt,
                        const struct rdmarpc_tls *tls);

/**
 * The cipher suite of a handle's connection, such as "TLS_AES_128_GCM_SHA256". NULL if it has no TLS, or
 * has yet to make a call.
 */
const char *rdmarpc_clnt_cipher(CLIENT *client);

/**
 * The same for the connection of xprt.
 */
const char *rdmarpc_svc_cipher(SVCXPRT *xprt);

/**
 * The subject of the client's verified certificate, such as "CN=alice,O=Example". NULL if there is none.
 * It lasts until the connection has ended and its last handler has returned.
 */
const char *rdmarpc_svc_identity(SVCXPRT *xprt);

/**
 * That certificate in DER form, whose length is stored in size. NULL if there is none.
 */
const void *rdmarpc_svc_certificate(SVCXPRT *xprt, size_t *size);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* RDMARPC_H */
