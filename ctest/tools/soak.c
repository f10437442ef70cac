/* soak CALLS CONNECTIONS: clients come and go, a third of them killed at a random moment, until they
 * have made that many of each. The server must end with what it had after warming up. Then it shows
 * how time and memory grow with ten times the size, and ten times the clients. */
#include "../support/ledger.h"

#include <malloc.h>

#define AT_ONCE 2
#define LONGEST 300001

static struct service service;
static _Atomic unsigned long *calls;

struct holdings {
	long descriptors, threads, kibibytes;
};

enum { TRIM = LAST_LEDGER_PROCEDURE + 1 };

/* TRIM has malloc return its free pages, so that the resident size is what is in use. */
static void dispatch(struct svc_req *request, SVCXPRT *xprt)
{
	if (request->rq_proc == TRIM) {
		malloc_trim(0);
		request->rq_proc = NULLPROC;
	}
	ledger_dispatch(request, xprt);
}

static long resident(void)
{
	CLIENT *client = udp_client_of(service);

	CHECK_CALL(client, TRIM, xdr_void, NULL, xdr_void, NULL);
	clnt_destroy(client);
	return status_field(service.pid, "RssAnon:") + status_field(service.pid, "RssShmem:");
}

static struct holdings at_rest(const char *when)
{
	sleep(1);
	struct holdings now = { open_descriptors(service.pid), status_field(service.pid, "Threads:"),
				resident() };

	printf("%s: %ld descriptors, %ld threads, %ld KiB\n", when, now.descriptors, now.threads,
	       now.kibibytes);
	return now;
}

static void be_client(unsigned seed, unsigned long count)
{
	struct account account = open_account(connect_to(service));
	struct itimerspec moment = { .it_value.tv_nsec = 1 + rand_r(&seed) % 3000000 };
	timer_t timer;

	if (rand_r(&seed) % 3 == 0) {
		struct sigevent death = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL };

		CHECK(!timer_create(CLOCK_MONOTONIC, &death, &timer) && !timer_settime(timer, 0, &moment, NULL));
	}
	for (; count > 0; count--, ++*calls) {
		u_int most = rand_r(&seed) % 100 ? 200 : LONGEST;

		append(&account, rand_r(&seed) % most, rand_r(&seed) % most);
	}
	clnt_destroy(account.client);
	_exit(0);
}

static void churn(unsigned long wanted_calls, unsigned long wanted_connections)
{
	unsigned long connections = 0, killed = 0, each = wanted_calls / wanted_connections * 3 / 2;
	double began = seconds_now();
	int running = 0, status;

	*calls = 0;
	do {
		while (running < AT_ONCE && (*calls < wanted_calls || connections < wanted_connections)) {
			pid_t child = fork();

			CHECK(child >= 0);
			if (child == 0)
				be_client(connections * 7919, each);
			running++, connections++;
		}
		CHECK(wait(&status) != service.pid);
		CHECK(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
		killed += status != 0;
	} while (--running > 0 || *calls < wanted_calls || connections < wanted_connections);
	printf("%lu calls on %lu connections, %lu killed, in %.1f s\n", *calls, connections, killed,
	       seconds_now() - began);
}

/* Returns how much the server has grown, in KiB, with that many clients that have each made calls. */
static long measure(int count, u_int len)
{
	struct account *accounts = calloc(count, sizeof *accounts);
	long grown = -resident();
	double cpu = -cpu_seconds(service.pid);

	for (int i = 0; i < count; i++)
		accounts[i] = open_account(connect_to(service));
	for (int i = 0; i < 10 * count; i++)
		append(&accounts[i % count], len, len);
	cpu += cpu_seconds(service.pid);
	grown += resident();
	printf("%d clients, 10 calls of %u bytes each: %.1f ms of the server's time, %ld KiB more\n",
	       count, len, cpu * 1000, grown);
	for (int i = 0; i < count; i++)
		clnt_destroy(accounts[i].client);
	free(accounts);
	usleep(100000);
	return grown;
}

int main(int argc, char **argv)
{
	CHECK(argc == 3);
	setlinebuf(stdout);
	calls = mmap(NULL, sizeof *calls, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	service = start_service(dispatch, svc_run);
	churn(3000, 10);
	struct holdings start = at_rest("start");

	churn(atol(argv[1]), atol(argv[2]));
	EVENTUALLY(open_descriptors(service.pid) <= start.descriptors);
	struct holdings end = at_rest("end");

	CHECK(end.threads == start.threads && end.kibibytes < start.kibibytes + 2048);

	long usual = measure(20, 1000);
	CHECK(measure(200, 1000) < 15 * usual + 1024);
	usual = measure(1, 1 << 20);
	CHECK(measure(1, 10 << 20) < 15 * usual + 1024);
	stop_service(service);
	return 0;
}
