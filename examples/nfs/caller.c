/*
 * A thread takes a caller's identity as its file-system user and groups. Linux keeps those for each
 * thread, and withholds root's rights to files while that user is not root.
 */
#include "caller.h"
#include <err.h>
#include <linux/securebits.h>
#include <stdlib.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Where there are both, the plain one takes 16-bit numbers. */
#ifdef SYS_setgroups32
#define SETGROUPS SYS_setgroups32
#else
#define SETGROUPS SYS_setgroups
#endif

enum { ROOT = 0, NOBODY = 65534 };

struct user { uid_t uid; gid_t gid; int group_count; gid_t *groups; };

static const struct user nobody = { NOBODY, NOBODY, 0, NULL };
static struct user server;
static int enabled;

/* No caller is root, so this is ROOT only outside a call, or when the server acts as itself. */
static _Thread_local uid_t caller = ROOT;

/* setfsuid and setfsgid report no errors. They return the old value, so a second call checks the first. */
static int set_user(uid_t uid)
{
	setfsuid(uid);
	return (uid_t)setfsuid(uid) == uid;
}

static int set_group(gid_t gid)
{
	setfsgid(gid);
	return (gid_t)setfsgid(gid) == gid;
}

/* The C library's setgroups would change every thread. */
static int become(const struct user *user)
{
	return syscall(SETGROUPS, user->group_count, user->groups) == 0 && set_group(user->gid) &&
	       set_user(user->uid);
}

static unsigned squashed(unsigned id)
{
	return id == ROOT ? NOBODY : id;
}

int become_caller(const struct svc_req *request)
{
	gid_t groups[NGRPS];
	struct user user = nobody;

	if (!enabled)
		return 1;
	if (request->rq_cred.oa_flavor == AUTH_SYS) {
		const struct authunix_parms *claim = (const void *)request->rq_clntcred;

		user = (struct user){ squashed(claim->aup_uid), squashed(claim->aup_gid), 0, groups };
		for (unsigned n = 0; n < claim->aup_len && n < NGRPS; n++)
			groups[user.group_count++] = squashed(claim->aup_gids[n]);
	}
	if (!become(&user))
		return become_server(), 0;
	caller = user.uid;
	return 1;
}

void become_server(void)
{
	if (enabled && !become(&server))
		errx(1, "cannot take back the server's identity");
	caller = ROOT;
}

void raise_rights(void)
{
	if (caller != ROOT && !set_user(ROOT))
		errx(1, "cannot take back the server's identity");
}

void lower_rights(void)
{
	if (caller != ROOT && !set_user(caller))
		errx(1, "cannot go on as user %u", caller);
}

int caller_is(uid_t user)
{
	return caller != ROOT && caller == user;
}

void act_as_callers(void)
{
	int count = getgroups(0, NULL);

	if (geteuid() != ROOT)
		errx(1, "-c needs root, to act as each caller");
	if (prctl(PR_GET_SECUREBITS) & SECBIT_NO_SETUID_FIXUP)
		errx(1, "-c would give callers root's rights, as the secure bit no_setuid_fixup is set");
	server = (struct user){ ROOT, getegid(), count, calloc(count + 1, sizeof(gid_t)) };
	if (!server.groups || getgroups(count, server.groups) < 0)
		err(1, "cannot list the server's groups");
	if (!become(&nobody))
		errx(1, "-c needs CAP_SETUID, CAP_SETGID and a user and group %d, to act as each caller", NOBODY);
	enabled = 1;
	become_server();
}
