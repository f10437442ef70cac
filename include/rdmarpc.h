/* What librdmarpc adds to TI-RPC. Programs that use only <rpc/rpc.h> do not need this file.
 * Generated from src/capi/ext by `make header`. */

#ifndef RDMARPC_H
#define RDMARPC_H

#include <rpc/rpc.h>
#include <stddef.h>
#include <stdint.h>

#endif  /* RDMARPC_H */
