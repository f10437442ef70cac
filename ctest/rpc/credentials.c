/* Programs that change user, as file servers do for each call, keep their links and get new ones. */
#include "../support/callers.h"

#include <dirent.h>
#include <sys/fsuid.h>
#include <sys/resource.h>

#define USER 1000

enum {
	ECHO_AS_EFFECTIVE_USER = FIRST_FREE_PROCEDURE, /* the reply too is sent as that user */
	ECHO_AS_FILE_USER,
	ECHO_WITHOUT_ROOT, /* for good */
};

static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	struct svc_req echo = { .rq_proc = ECHO };

	switch (request->rq_proc) {
	case ECHO_AS_EFFECTIVE_USER:
		pthread_mutex_lock(&lock);
		CHECK(seteuid(USER) == 0);
		standard_dispatch(&echo, xprt);
		CHECK(seteuid(0) == 0);
		pthread_mutex_unlock(&lock);
		break;
	case ECHO_AS_FILE_USER:
		setfsuid(USER);
		standard_dispatch(&echo, xprt);
		CHECK(setfsuid(0) == USER);
		break;
	case ECHO_WITHOUT_ROOT:
		CHECK(setuid(USER) == 0);
		standard_dispatch(&echo, xprt);
		break;
	default:
		standard_dispatch(request, xprt);
	}
}

/* Valgrind cannot grow a stack for the signal by which glibc has each thread change user. */
static __attribute__((noinline)) void grow_stack(void)
{
	volatile char room[256 << 10];

	for (size_t index = sizeof room; index > 0; index -= 4096)
		room[index - 1] = 0;
}

/* Root is free of the limit, and the user whom it becomes is not. */
static struct service start(void)
{
	struct rlimit limit;

	grow_stack();
	CHECK(getrlimit(RLIMIT_MEMLOCK, &limit) == 0);
	if (limit.rlim_cur > 8 << 20)
		CHECK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 8 << 20, 8 << 20 }) == 0);
	return start_service(dispatch, svc_run);
}

static struct service connect_in_turn(rpcproc_t procedure)
{
	struct service service = start();
	CLIENT *clients[3];

	for (int index = 0; index < 3; index++) {
		clients[index] = link_to(service);
		for (int earlier = 0; earlier <= index; earlier++) {
			check_echo_by(clients[earlier], procedure, SHORT);
			check_echo_by(clients[earlier], procedure, LONG);
		}
	}
	for (int index = 0; index < 3; index++)
		finish_with(clients[index]);
	return service;
}

static void server_changes_its_effective_user(void)
{
	stop_service(connect_in_turn(ECHO_AS_EFFECTIVE_USER));
}

static void server_changes_its_file_system_user(void)
{
	stop_service(connect_in_turn(ECHO_AS_FILE_USER));
}

static void server_gives_up_root_and_keeps_none(void)
{
	struct service service = connect_in_turn(ECHO_WITHOUT_ROOT);
	char path[64];
	int threads = 0;

	snprintf(path, sizeof path, "/proc/%d/task", service.pid);
	DIR *tasks = opendir(path);
	CHECK(tasks != NULL);
	for (struct dirent *task; (task = readdir(tasks));) {
		pid_t thread = atoi(task->d_name);

		CHECK(!thread || (status_field(thread, "Uid:") == USER && status_field(thread, "CapPrm:") == 0));
		threads += thread > 0;
	}
	CHECK(threads > 0);
	closedir(tasks);
	stop_service(service);
}

static _Atomic int is_done;

static void *keep_the_server_changing(void *client)
{
	while (!is_done)
		check_echo_by(client, ECHO_AS_EFFECTIVE_USER, SHORT);
	return NULL;
}

/* Each request for a link then waits on a descriptor that other credentials opened. */
static void clients_connect_to_a_server_that_keeps_changing(void)
{
	struct service service = start();
	struct threads threads = { 0 };
	CLIENT *busy = link_to(service);

	add_threads(&threads, 2, keep_the_server_changing, busy);
	for (int round = 0; round < 6; round++)
		finish_with(link_to(service));
	is_done = 1;
	join_threads(&threads);
	finish_with(busy);
	stop_service(service);
}

static void client_changes_user_between_calls(void)
{
	struct service service = start();
	CLIENT *client = link_to(service);

	for (int round = 0; round < 4; round++) {
		CHECK(seteuid(round % 2 ? 0 : USER) == 0);
		check_echo_by(client, ECHO, LONG);
		finish_with(link_to(service));
	}
	finish_with(client);
	stop_service(service);
}

int main(void)
{
	return RUN_CASES(CASE(server_changes_its_effective_user), CASE(server_changes_its_file_system_user),
			 CASE(server_gives_up_root_and_keeps_none), CASE(client_changes_user_between_calls),
			 CASE(clients_connect_to_a_server_that_keeps_changing));
}
