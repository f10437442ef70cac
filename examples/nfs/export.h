/* The exported directory: its file handles, and the resources of this thread's current call. */
#include "nfs.h"
#include <sys/stat.h>

/* A file that a handle names. `fd` only locates it (O_PATH); `self` is a name for that. */
struct file {
	int fd;
	char self[32];
	const char *path;
	struct statx status;
};

void export_directory(const char *directory);
nfs_fh *root_handle(void);

/* These fail with NULL and errno. What they return lasts until end_call. */
struct file *by_handle(const nfs_fh *handle);
struct file *by_name(const struct file *directory, const char *name);
/* The directory of `where`, if its name is one that can be made or removed there. */
struct file *parent_of(const diropargs *where);
/* A descriptor for the contents of a regular file or directory, or -1 with errno. */
int contents(const struct file *file, int flags);
/* Whether the caller has the `rights` R_OK, W_OK or X_OK by the file's mode. */
int permits(const struct file *file, int rights);

/* For a file whose status is known, by its name in `directory`. */
nfs_fh *handle_for(const struct file *directory, const char *name, const struct statx *status);
nfs_fh *handle_of(const struct file *file);
int status_at(int fd, const char *name, struct statx *status);

/*
 * Calls may run side by side. A procedure holds the export from before it looks at a handle, and
 * exclusively if it changes names or attributes, so no path changes under another call. One that
 * reads or writes data also holds that one file, which brings its status up to date.
 */
enum hold { SHARED, ALONE };
void hold_export(enum hold how);
int hold_file(struct file *file, enum hold how);
void release_holds(void);

void begin_call(void);
/* Memory that lasts until end_call: zeroed, or as it comes. */
void *temporary(size_t size);
void *temporary_buffer(size_t size);
void end_call(void);
