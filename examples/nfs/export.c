/*
 * A handle is an inode's number and time of birth, so it outlives the server. A table remembers
 * where each inode was last seen, and is refilled by walking the export when it is wrong. Every
 * file is opened by a path beneath the export, so no handle leads out of it.
 */
#include "export.h"
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <linux/openat2.h>
#include <obstack.h>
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

static void *places;
static struct obstack memory;
static void *first_temporary;
static int descriptors[8], descriptor_count;

void *temporary(size_t size)
{
	return memset(obstack_alloc(&memory, size), 0, size);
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
	obstack_free(&memory, first_temporary);
	first_temporary = temporary(1);
}

static int by_inode(const void *a, const void *b)
{
	uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;

	return (x > y) - (x < y);
}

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

	file->fd = until_end_of_call(syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how));
	file->path = obstack_copy0(&memory, path, strlen(path));
	sprintf(file->self, "/proc/self/fd/%d", file->fd);
	return file->fd < 0 || status_at(file->fd, "", &file->status) < 0 ? NULL : file;
}

static struct file *where_last_seen(uint64_t inode)
{
	struct place **place = tfind(&inode, &places, by_inode);
	struct file *file = place ? by_path((*place)->path) : NULL;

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
		tdestroy(places, free);
		places = NULL;
		nftw(".", visit, 16, FTW_PHYS | FTW_MOUNT);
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

struct file *by_name(const struct file *directory, const char *name)
{
	if (!S_ISDIR(directory->status.stx_mode))
		return errno = ENOTDIR, NULL;
	if (!*name || strchr(name, '/'))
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

int contents(const struct file *file, int flags)
{
	if (!S_ISREG(file->status.stx_mode) && !S_ISDIR(file->status.stx_mode))
		return errno = EINVAL, -1;
	return until_end_of_call(open(file->self, flags));
}

nfs_fh *handle_for(const struct file *directory, const char *name, const struct statx *status)
{
	struct identity identity = identify(status);
	nfs_fh *handle = temporary(sizeof *handle);

	remember(identity.inode, join(directory, name));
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
	obstack_begin(&memory, 1 << 16);
	first_temporary = temporary(1);
	if (chdir(directory) < 0 || !root_handle())
		err(1, "%s", directory);
	end_call();
	umask(0);
}
