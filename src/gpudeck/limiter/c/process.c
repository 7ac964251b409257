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
/* With any other model, the first use of this variable in a thread would enter the loader. */
static __thread int mutexes_held __attribute__((tls_model("initial-exec")));
/* This is the library's path as the loader named it. No variable says where the files are, so a
 * process with an empty environment finds them too. */
static const char *own_path;

/* A child has neither its parent's memory on the card, nor its locks, nor its other threads. */
static void start_afresh(void) {
    for (int n = 0; n < MUTEXES; n++)
        mutexes[n] = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    for (const fork_handler *handler = __start_after_fork; handler < __stop_after_fork; handler++)
        (*handler)();
}

/* This runs before the first mutex is taken, since dladdr takes the loader's lock. Two threads may
 * both run it, which does no harm. */
static void prepare(void) {
    if (__register_atfork) __register_atfork(NULL, NULL, start_afresh, NULL);
    Dl_info library;
    __atomic_store_n(&own_path, dladdr(mutexes, &library) ? library.dli_fname : "", __ATOMIC_RELEASE);
}

void lock(enum mutex mutex) {
    if (!__atomic_load_n(&own_path, __ATOMIC_ACQUIRE)) prepare();
    pthread_mutex_lock(&mutexes[mutex]);
    mutexes_held++;
}

void unlock(enum mutex mutex) {
    mutexes_held--;
    pthread_mutex_unlock(&mutexes[mutex]);
}

bool holds_a_mutex(void) { return mutexes_held > 0; }

int open_beside(const char *name, int flags) {
    const char *library = __atomic_load_n(&own_path, __ATOMIC_ACQUIRE);
    const char *slash = strrchr(library, '/');
    char path[PATH_MAX];
    if (!slash ||
        snprintf(path, sizeof path, "%.*s/%s", (int)(slash - library), library, name) >= PATH_MAX) {
        errno = ENOENT;
        return -1;
    }
    return open(path, flags | O_CLOEXEC);
}

void tell_user(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vdprintf(STDERR_FILENO, format, arguments);
    va_end(arguments);
}
