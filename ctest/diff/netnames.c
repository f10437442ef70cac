/* Network names and public keys, with an /etc and a domain of the test's own. */
#include <rpc/rpc.h>
#include <sched.h>
#include <string.h>
#include <sys/mount.h>

#include "check.h"

bool_t __svc_clean_idle(fd_set *, int, bool_t);

extern int (*__getpublickey_LOCAL)(const char *, char *);

static void create(const char *path, const char *text)
{
	FILE *file = fopen(path, "w");

	CHECK(file && fputs(text, file) >= 0 && !fclose(file));
}

static int own_key(const char *netname, char *key)
{
	return sprintf(key, "key of %s", netname);
}

static void compose(void)
{
	char name[MAXNETNAMELEN + 1], domain[MAXNETNAMELEN + 1] = "";

	CHECK(getnetname(name) && !strcmp(name, "unix.here@example"));
	CHECK(host2netname(name, "a.b", "c.d.") && !strcmp(name, "unix.a.b@c.d."));
	CHECK(user2netname(name, -2, NULL) && !strcmp(name, "unix.4294967294@example"));
	memset(domain, 'd', MAXNETNAMELEN - strlen("unix.h@"));
	CHECK(host2netname(name, "h", domain) && strlen(name) == MAXNETNAMELEN);
	CHECK(!host2netname(name, "hh", domain) && !user2netname(name, 10, domain));
}

static void resolve(char *netname)
{
	char host[16] = "untouched", key[1024] = "untouched";
	gid_t gid, groups[NGRPS];
	uid_t uid;
	int count, found = netname2host(netname, host, sizeof host);

	printf("%s: host %d %s,", netname, found, host);
	if (netname2user(netname, &uid, &gid, &count, groups)) {
		printf(" user %u:%u", uid, gid);
		for (int i = 0; i < count; i++)
			printf(" %u", groups[i]);
	}
	found = getpublickey(netname, key);
	printf(", public %d %s", found, key);
	found = getpublicandprivatekey(netname, key);
	printf(", both %d %s\n", found, key);
}

int main(void)
{
	static char *const netnames[] = {
		"unix.0@example", "unix.1000@example", "unix.1001@example", "unix.1000@other",
		"unix.a.b@example", "unix.a-host-with-a-long-name@example", "unix.@example", "unix.a",
		"plain", "", "unix.h@far", "unix.5@far", "unix.7@far",
	};
	char key[64];

	CHECK(!unshare(CLONE_NEWUTS | CLONE_NEWNS) && !mount("tmpfs", "/etc", "tmpfs", 0, NULL));
	/* By a command, because valgrind lacks the system call. */
	CHECK(!sethostname("here", 4) && !system("domainname example"));
	create("/etc/passwd", "root:x:0:0::/:/bin/sh\nann:x:1000:100::/:/bin/sh\n");
	create("/etc/group", "users:x:100:\nstaff:x:50:ann\ndisk:x:6:root,ann\n");
	compose();
	resolve("unix.5@far");
	create("/etc/netid", "# hosts\nunix.h@far 0:host\nunix.5@far\t55:66,7,8\nunix.7@far 9:10\n");
	create("/etc/publickey", "# keys\nunix.h@far 0123:4567\nplain nocolon\nunix.5@far\t 89:ab x");
	for (size_t i = 0; i < sizeof netnames / sizeof *netnames; i++)
		resolve(netnames[i]);
	__getpublickey_LOCAL = own_key;
	CHECK(getpublickey("plain", key) && !strcmp(key, "key of plain"));

	CHECK(!__svc_clean_idle(&svc_fdset, 0, TRUE));
	CHECK(!authdes_create("unix.h@far", 60, NULL, NULL));
	CHECK(!authdes_seccreate("unix.h@far", 60, NULL, NULL));
	CHECK(!authdes_pk_create("unix.h@far", NULL, 60, NULL, NULL));
	return 0;
}
