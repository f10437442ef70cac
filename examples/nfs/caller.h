/* Whose rights a thread has. Until act_as_callers, they are always the server's. */
#include <rpc/rpc.h>

/* Ends the program unless it can take the identity of other users. */
void act_as_callers(void);

/* Around a call. False if this host can have no such user or group, and then nothing has changed. */
int become_caller(const struct svc_req *request);
void become_server(void);

/* Within a call, around what needs the server's rights to files. These do not nest, and keep errno. */
void raise_rights(void);
void lower_rights(void);

/* Whether this thread acts for a caller, and that caller is `user`. */
int caller_is(uid_t user);
