/* Finds the one ledger that all of a container's processes share.
 *
 * `gpudeck run` puts the ledger beside the library. In a pod that folder is read-only, so the ledger
 * lies in /dev/shm. Other containers may share /dev/shm, so the ledger is named after the library's
 * folder, which is a file system of its own in each container. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "limiter.h"

#define PATH_BYTES 96

static bool name_after_folder(char path[PATH_BYTES]) {
    int folder = open_beside(".", O_PATH);
    if (folder < 0) return false;
    struct stat status;
    /* glibc has a function named fstat only from version 2.33. */
    bool is_known = !syscall(SYS_fstat, folder, &status);
    close(folder);
    if (is_known)
        snprintf(path, PATH_BYTES, "/dev/shm/.gpudeck-ledger-%lu-%lu", (unsigned long)status.st_dev,
                 (unsigned long)status.st_ino);
    return is_known;
}

/* The file gets its mode before its name, so no other user ever finds it closed to them. */
static bool create_for_all_users(const char *path) {
    char draft[PATH_BYTES + sizeof "-XXXXXX"];
    snprintf(draft, sizeof draft, "%s-XXXXXX", path);
    int file = mkostemp(draft, O_CLOEXEC);
    if (file < 0) return false;
    bool exists = !fchmod(file, 0666) && (!link(draft, path) || errno == EEXIST);
    close(file);
    unlink(draft);
    return exists;
}

int open_ledger(void) {
    int file = open_beside("ledger", O_RDWR);
    char path[PATH_BYTES];
    if (file >= 0 || errno != ENOENT || !name_after_folder(path)) return file;
    /* With O_CREAT, fs.protected_regular would refuse a file that another user has made. */
    int flags = O_RDWR | O_NOFOLLOW | O_CLOEXEC;
    file = open(path, flags);
    return file < 0 && errno == ENOENT && create_for_all_users(path) ? open(path, flags) : file;
}
