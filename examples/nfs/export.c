/*
 * A handle is an inode's number and time of birth, so it outlives the server. A table remembers
 * where each inode was last seen, and is refilled by walking the export when it is wrong. Every
 * file is opened by a path beneath the export, so no handle leads out of it.
 *
 * Files are found with the server's rights: the table is everyone's, and a handle stays good when a
 * directory above its file is closed to the caller. What is done to them is done with the caller's.
 */
#include "caller.h"
#include "export.h"
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <linux/openat2.h>
#include <obstack.h>
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define obstack_chunk_alloc malloc
#define obstack_chunk_free free

struct identity { uint64_t inode, birth; };
struct place { uint64_t inode; char path[]; };

/* By default a stream of readers would keep a writer out for ever. */
#define WRITERS_FIRST PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP
enum { FILE_LOCKS = 61 };

/* Taken in this order. Files share their locks, by inode number. */
static pthread_rwlock_t export_lock = WRITERS_FIRST;
static pthread_rwlock_t file_locks[FILE_LOCKS] = { [0 ... FILE_LOCKS - 1] = WRITERS_FIRST };
static pthread_mutex_t places_lock = PTHREAD_MUTEX_INITIALIZER;
static void *places;

static _Thread_local struct obstack memory;
static _Thread_local int descriptors[8], descriptor_count;
static _Thread_local pthread_rwlock_t *held_file;

static void take(pthread_rwlock_t *lock, enum hold how)
{
	if ((errno = how == ALONE ? pthread_rwlock_wrlock(lock) : pthread_rwlock_rdlock(lock)))
		err(1, "cannot take a lock");
}

void hold_export(enum hold how)
{
	take(&export_lock, how);
}

int hold_file(struct file *file, enum hold how)
{
	held_file = &file_locks[file->status.stx_ino % FILE_LOCKS];
	take(held_file, how);
	return status_at(file->fd, "", &file->status) == 0;
}

void release_holds(void)
{
	if (held_file)
		pthread_rwlock_unlock(held_file);
	held_file = NULL;
	pthread_rwlock_unlock(&export_lock);
}

void begin_call(void)
{
	obstack_begin(&memory, 1 << 14);
}

void *temporary_buffer(size_t size)
{
	return obstack_alloc(&memory, size);
}

void *temporary(size_t size)
{
	return memset(temporary_buffer(size), 0, size);
}

static int until_end_of_call(int fd)
{
	if (fd >= 0)
		descriptors[descriptor_count++] = fd;
	return fd;
}

void end_call(void)
{
	while (descriptor_count > 0)
		close(descriptors[--descriptor_count]);
	obstack_free(&memory, NULL);
}

static int by_inode(const void *a, const void *b)
{
	uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;

	return (x > y) - (x < y);
}

/* The caller has places_lock. */
static void remember(uint64_t inode, const char *path)
{
	struct place *place = malloc(sizeof *place + strlen(path) + 1), **slot;

	if (!place)
		return;
	place->inode = inode;
	strcpy(place->path, path);
	slot = tsearch(place, &places, by_inode);
	if (!slot) {
		free(place);
	} else if (*slot != place) {
		free(*slot);
		*slot = place;
	}
}

static int visit(const char *path, const struct stat *status, int type, struct FTW *depth)
{
	(void)depth;
	if (type != FTW_NS)
		remember(status->st_ino, path);
	return 0;
}

int status_at(int fd, const char *name, struct statx *status)
{
	return statx(fd, name, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS | STATX_BTIME, status);
}

static struct identity identify(const struct statx *status)
{
	uint64_t birth = (uint64_t)status->stx_btime.tv_sec << 30 | status->stx_btime.tv_nsec;

	return (struct identity){ status->stx_ino, status->stx_mask & STATX_BTIME ? birth : 0 };
}

static struct file *by_path(const char *path)
{
	struct open_how how = {
		.flags = O_PATH | O_NOFOLLOW,
		.resolve = RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS | RESOLVE_NO_XDEV,
	};
	struct file *file = temporary(sizeof *file);

	raise_rights();
	file->fd = until_end_of_call(syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how));
	lower_rights();
	file->path = obstack_copy0(&memory, path, strlen(path));
	sprintf(file->self, "/proc/self/fd/%d", file->fd);
	return file->fd < 0 || status_at(file->fd, "", &file->status) < 0 ? NULL : file;
}

static void walk_export(void)
{
	pthread_mutex_lock(&places_lock);
	tdestroy(places, free);
	places = NULL;
	raise_rights();
	nftw(".", visit, 16, FTW_PHYS | FTW_MOUNT);
	lower_rights();
	pthread_mutex_unlock(&places_lock);
}

static struct file *where_last_seen(uint64_t inode)
{
	struct place **place;
	struct file *file;
	char *path = NULL;

	pthread_mutex_lock(&places_lock);
	if ((place = tfind(&inode, &places, by_inode)))
		path = obstack_copy0(&memory, (*place)->path, strlen((*place)->path));
	pthread_mutex_unlock(&places_lock);
	file = path ? by_path(path) : NULL;
	return file && file->status.stx_ino == inode ? file : NULL;
}

struct file *by_handle(const nfs_fh *handle)
{
	struct identity wanted;
	struct file *file;

	if (handle->data.data_len != sizeof wanted)
		return errno = EBADF, NULL;
	memcpy(&wanted, handle->data.data_val, sizeof wanted);
	if (!(file = where_last_seen(wanted.inode))) {
		walk_export();
		file = where_last_seen(wanted.inode);
	}
	return file && identify(&file->status).birth == wanted.birth ? file : (errno = ESTALE, NULL);
}

/* Paths are "." or begin with "./". The export is its own parent. */
static char *join(const struct file *directory, const char *name)
{
	char *path = strcpy(temporary(strlen(directory->path) + strlen(name) + 2), directory->path);

	if (strcmp(name, "..") && strcmp(name, "."))
		strcat(strcat(path, "/"), name);
	else if (name[1] && path[1])
		*strrchr(path, '/') = '\0';
	return path;
}

/* Not access(), which answers for the real user. */
int permits(const struct file *file, int rights)
{
	return faccessat(AT_FDCWD, file->self, rights, AT_EACCESS) == 0;
}

struct file *by_name(const struct file *directory, const char *name)
{
	if (!S_ISDIR(directory->status.stx_mode))
		return errno = ENOTDIR, NULL;
	if (!*name || strchr(name, '/') || !permits(directory, X_OK))
		return errno = EACCES, NULL;
	return by_path(join(directory, name));
}

struct file *parent_of(const diropargs *where)
{
	if (!*where->name || strchr(where->name, '/') || !strcmp(where->name, ".") ||
	    !strcmp(where->name, ".."))
		return errno = EACCES, NULL;
	return by_handle(&where->dir);
}

/*
 * The server does not see a client open a file, so the mode may have changed since, or never have
 * allowed what its creator does. Nor can it tell running a file from reading it. RFC 1813, 4.4.
 */
static int despite_mode(const struct file *file, int flags)
{
	return S_ISREG(file->status.stx_mode) &&
	       (caller_is(file->status.stx_uid) || ((flags & O_ACCMODE) == O_RDONLY && permits(file, X_OK)));
}

int contents(const struct file *file, int flags)
{
	int fd;

	if (!S_ISREG(file->status.stx_mode) && !S_ISDIR(file->status.stx_mode))
		return errno = EINVAL, -1;
	if ((fd = open(file->self, flags)) < 0 && errno == EACCES && despite_mode(file, flags)) {
		raise_rights();
		fd = open(file->self, flags);
		lower_rights();
	}
	return until_end_of_call(fd);
}

nfs_fh *handle_for(const struct file *directory, const char *name, const struct statx *status)
{
	struct identity identity = identify(status);
	nfs_fh *handle = temporary(sizeof *handle);

	pthread_mutex_lock(&places_lock);
	remember(identity.inode, join(directory, name));
	pthread_mutex_unlock(&places_lock);
	handle->data.data_len = sizeof identity;
	handle->data.data_val = obstack_copy(&memory, &identity, sizeof identity);
	return handle;
}

nfs_fh *handle_of(const struct file *file)
{
	return handle_for(file, ".", &file->status);
}

nfs_fh *root_handle(void)
{
	struct file *root = by_path(".");

	return root ? handle_of(root) : NULL;
}

void export_directory(const char *directory)
{
	begin_call();
	if (chdir(directory) < 0 || !root_handle())
		err(1, "%s", directory);
	end_call();
	umask(0);
}
