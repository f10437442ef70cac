/* fork-and-call HOST PROGRAM: makes 10 null calls, and 5 more in a child, which prints both pids.
 * For a line of input the child closes every descriptor above its socket, and makes 5 again. */
#include "check.h"
#include <rpc/rpc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void call(CLIENT *client, int count)
{
	struct timeval timeout = { .tv_sec = 30 };
	xdrproc_t nothing = (xdrproc_t)xdr_void;

	while (count-- > 0)
		CHECK(clnt_call(client, 0, nothing, NULL, nothing, NULL, timeout) == RPC_SUCCESS);
}

int main(int argc, char **argv)
{
	CLIENT *client;
	int fd;

	CHECK(argc == 3 && setenv("RDMARPC_TRANSPORT", "tcp", 1) == 0);
	CHECK((client = clnt_create(argv[1], atoi(argv[2]), 1, "tcp")) != NULL);
	call(client, 10);
	if (fork() != 0)
		return wait(NULL) < 0;
	call(client, 5);
	dprintf(STDOUT_FILENO, "%d %d\n", getppid(), getpid());
	CHECK(getchar() == '\n' && clnt_control(client, CLGET_FD, &fd));
	closefrom(fd + 1);
	call(client, 5);
	dprintf(STDOUT_FILENO, "closed\n");
	return getchar() != EOF;
}
