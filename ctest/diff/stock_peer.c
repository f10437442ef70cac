/* Large records in both directions, with a peer that runs on libtirpc whatever this process does. */
#include "wire.h"

#include <rpc/rpc_com.h>

#define LIMIT (4 << 20)

/* libtirpc's server decodes only calls of one fragment once it has a limit. */
static void call_with_all_sizes(struct service service, int limit, u_int send_size)
{
	const u_int sizes[] = { 0, 1, 3999, 9000, 65476, 65492, 65536, 65539, 131072, 262000, 1 << 20, 3000001 };
	int fd = RPC_ANYSOCK;
	CLIENT *client = clnttcp_create(&service.address, TEST_PROGRAM, TEST_VERSION, &fd, send_size, 0);

	CHECK(client != NULL);
	for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
		check_get(client, sizes[i]);
		if (limit && sizes[i] + 56 > (send_size ?: 65536))
			continue;
		check_put(client, sizes[i]);
		check_echo(client, sizes[i], i);
	}
	clnt_destroy(client);
}

static void serve(int listener, int limit)
{
	static struct tally counts;

	tally = &counts;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	CHECK(!limit || rpc_control(RPC_SVC_CONNMAXREC_SET, &limit));
	CHECK(svc_reg(svc_vc_create(listener, 0, 0), TEST_PROGRAM, TEST_VERSION, standard_dispatch, NULL));
	svc_run();
}

/* Runs this program again, with the listener as its input. */
static pid_t start(char *program, char *role, int stock, int listener, int limit)
{
	pid_t child = fork();
	char number[16];

	if (child == 0) {
		if (stock)
			unsetenv("LD_PRELOAD");
		sprintf(number, "%d", limit);
		CHECK(dup2(listener, STDIN_FILENO) == 0);
		CHECK(execv(program, (char *[]){ program, role, number, NULL }) == 0);
	}
	return child;
}

int main(int argc, char **argv)
{
	struct service service;

	if (argc == 3) {
		CHECK(getsockname(STDIN_FILENO, (struct sockaddr *)&service.address, &(socklen_t){ sizeof service.address }) == 0);
		if (!strcmp(argv[1], "server"))
			serve(STDIN_FILENO, atoi(argv[2]));
		for (u_int send_size = 0; send_size <= 1 << 18; send_size += 1 << 18)
			call_with_all_sizes(service, atoi(argv[2]), send_size);
		return 0;
	}
	for (int limit = 0; limit <= LIMIT; limit += LIMIT) {
		for (int stock_server = 0; stock_server < 2; stock_server++) {
			int listener = bound_socket(SOCK_STREAM, &service.address);

			service.pid = start(argv[0], "server", stock_server, listener, limit);
			await_success(start(argv[0], "client", !stock_server, listener, limit));
			stop_service(service);
			close(listener);
		}
	}
	return 0;
}
