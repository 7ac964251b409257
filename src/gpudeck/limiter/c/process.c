/* Locks, forks and files, inside a process that knows nothing of the limiter. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "limiter.h"

/* This is pthread_atfork. It is weak so that musl, which lacks it, can still load the library. */
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *)
    __attribute__((weak));

/* The linker defines these around the handlers that AFTER_FORK has listed. */
extern const fork_handler __start_after_fork[] __attribute__((visibility("hidden")));
extern const fork_handler __stop_after_fork[] __attribute__((visibility("hidden")));

static pthread_mutex_t mutexes[] = {[0 ... MUTEXES - 1] = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};

/* A child has neither its parent's memory on the card, nor its locks, nor its other threads. */
static void start_afresh(void) {
    for (int n = 0; n < MUTEXES; n++)
        mutexes[n] = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    for (const fork_handler *each = __start_after_fork; each < __stop_after_fork; each++) (*each)();
}

void lock(enum mutex mutex) {
    static bool knows_of_forks;
    /* Two threads may both register it, which does no harm. */
    if (!__atomic_load_n(&knows_of_forks, __ATOMIC_ACQUIRE) && __register_atfork) {
        __register_atfork(NULL, NULL, start_afresh, NULL);
        __atomic_store_n(&knows_of_forks, true, __ATOMIC_RELEASE);
    }
    pthread_mutex_lock(&mutexes[mutex]);
}

void unlock(enum mutex mutex) { pthread_mutex_unlock(&mutexes[mutex]); }

/* No variable says where the files are, so a process with an empty environment finds them too. */
int open_beside(const char *path, int flags) {
    Dl_info library;
    const char *slash = dladdr(mutexes, &library) ? strrchr(library.dli_fname, '/') : NULL;
    char whole[PATH_MAX];
    if (!slash || snprintf(whole, sizeof whole, "%.*s/%s", (int)(slash - library.dli_fname),
                           library.dli_fname, path) >= PATH_MAX) {
        errno = ENOENT;
        return -1;
    }
    return open(whole, flags | O_CLOEXEC);
}

void tell_user(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vdprintf(STDERR_FILENO, format, arguments);
    va_end(arguments);
}
