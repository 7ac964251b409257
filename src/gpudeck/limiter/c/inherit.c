/* For `gpudeck run`, which cannot write /etc/ld.so.preload: a library of its own that puts
 * LD_PRELOAD back into each environment that a program is started with.
 *
 * These may run in the child of a vfork, so they use nothing but the stack. */
#include <dlfcn.h>
#include <limits.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define VARIABLE "LD_PRELOAD="
/* Another library's constructor may start a program before ours has run. */
#define NEXT(name) (next_##name ?: (__typeof__(next_##name))dlsym(RTLD_NEXT, #name))

static __typeof__(&execve) next_execve, next_execvpe;
static __typeof__(&fexecve) next_fexecve;
static __typeof__(&posix_spawn) next_posix_spawn, next_posix_spawnp;
static char libraries[2 * PATH_MAX + 32];

__attribute__((constructor)) static void prepare(void) {
    Dl_info own;
    const char *slash = dladdr(libraries, &own) ? strrchr(own.dli_fname, '/') : NULL;
    if (slash)
        snprintf(libraries, sizeof libraries, "%.*s/limiter.so:%s", (int)(slash - own.dli_fname),
                 own.dli_fname, own.dli_fname);
    next_execve = NEXT(execve);
    next_execvpe = NEXT(execvpe);
    next_fexecve = NEXT(fexecve);
    next_posix_spawn = NEXT(posix_spawn);
    next_posix_spawnp = NEXT(posix_spawnp);
}

static const char *preloaded_in(char *const given[]) {
    const char *value = "";
    for (; given && *given; given++)
        if (!strncmp(*given, VARIABLE, strlen(VARIABLE))) value = *given + strlen(VARIABLE);
    return value;
}

static size_t length_of(char *const given[]) {
    size_t length = 0;
    while (given && given[length]) length++;
    return length;
}

static char *const *with_preload(char *const given[], char *copy[], char *variable) {
    const char *present = preloaded_in(given);
    if (strstr(present, libraries)) return given;
    /* Last, as /etc/ld.so.preload would have them: a sanitizer's runtime insists on being first. */
    stpcpy(stpcpy(stpcpy(stpcpy(variable, VARIABLE), present), *present ? ":" : ""), libraries);
    char **end = copy;
    for (; given && *given; given++)
        if (strncmp(*given, VARIABLE, strlen(VARIABLE))) *end++ = *given;
    end[0] = variable;
    end[1] = NULL;
    return copy;
}

#define WITH_PRELOAD(given)                                                        \
    with_preload(given, __builtin_alloca((length_of(given) + 2) * sizeof(char *)), \
                 __builtin_alloca(sizeof VARIABLE + strlen(preloaded_in(given)) +  \
                                  1 + strlen(libraries)))

EXPORTED int execve(const char *path, char *const arguments[], char *const given[]) {
    return NEXT(execve)(path, arguments, WITH_PRELOAD(given));
}

EXPORTED int execvpe(const char *file, char *const arguments[], char *const given[]) {
    return NEXT(execvpe)(file, arguments, WITH_PRELOAD(given));
}

EXPORTED int fexecve(int file, char *const arguments[], char *const given[]) {
    return NEXT(fexecve)(file, arguments, WITH_PRELOAD(given));
}

EXPORTED int execv(const char *path, char *const arguments[]) {
    return NEXT(execve)(path, arguments, WITH_PRELOAD(environ));
}

EXPORTED int execvp(const char *file, char *const arguments[]) {
    return NEXT(execvpe)(file, arguments, WITH_PRELOAD(environ));
}

/* libc's own versions of these three call its execve directly, and never the one above. */

static size_t length_of_list(const char *first, va_list rest) {
    va_list copy;
    va_copy(copy, rest);
    size_t length = 0;
    for (const char *each = first; each; each = va_arg(copy, const char *)) length++;
    va_end(copy);
    return length;
}

/* Declares `arguments`, and `rest`, which is left just past their closing NULL. */
#define GATHER(first)                                                 \
    va_list rest;                                                     \
    va_start(rest, first);                                            \
    char *arguments[length_of_list(first, rest) + 1];                 \
    arguments[0] = (char *)first;                                     \
    for (size_t n = 0; arguments[n]; n++) arguments[n + 1] = va_arg(rest, char *)

EXPORTED int execl(const char *path, const char *first, ...) {
    GATHER(first);
    va_end(rest);
    return NEXT(execve)(path, arguments, WITH_PRELOAD(environ));
}

EXPORTED int execlp(const char *file, const char *first, ...) {
    GATHER(first);
    va_end(rest);
    return NEXT(execvpe)(file, arguments, WITH_PRELOAD(environ));
}

EXPORTED int execle(const char *path, const char *first, ...) {
    GATHER(first);
    char *const *given = va_arg(rest, char *const *);
    va_end(rest);
    return NEXT(execve)(path, arguments, WITH_PRELOAD(given));
}

/* Only glibc 2.34 and later have it, so this makes the system call itself. */
EXPORTED int execveat(int folder, const char *path, char *const arguments[], char *const given[],
                      int flags) {
    return (int)syscall(SYS_execveat, folder, path, arguments, WITH_PRELOAD(given), flags);
}

EXPORTED int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                         const posix_spawnattr_t *attributes, char *const arguments[],
                         char *const given[]) {
    return NEXT(posix_spawn)(pid, path, actions, attributes, arguments, WITH_PRELOAD(given));
}

EXPORTED int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                          const posix_spawnattr_t *attributes, char *const arguments[],
                          char *const given[]) {
    return NEXT(posix_spawnp)(pid, file, actions, attributes, arguments, WITH_PRELOAD(given));
}
