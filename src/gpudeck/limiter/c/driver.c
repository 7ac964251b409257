/* Finds the functions that the limiter calls and does not link to. */
#include <dlfcn.h>

#include "limiter.h"

/* musl lacks dlvsym, and must still be able to load the library. */
#pragma weak dlvsym

#define SYMBOL(symbol, ...) [CALL_##symbol] = #symbol,
const char *const symbols[CALLS] = {
    WRAPPED_CUDA(SYMBOL) WRAPPED_NVML(SYMBOL) OTHER_CUDA(SYMBOL) OTHER_NVML(SYMBOL)
};

EARLY Lookup *real_dlsym(void) {
    static Lookup *known;
    Lookup *found = __atomic_load_n(&known, __ATOMIC_RELAXED);
    if (!found && dlvsym) {
        found = dlvsym(RTLD_NEXT, "dlsym", OLDEST_GLIBC);
        __atomic_store_n(&known, found, __ATOMIC_RELAXED);
    }
    return found;
}

static bool is_nvml(enum call call) { return *symbols[call] == 'n'; }

/* All of a library's functions are looked up at the first call, which is made with no mutex held.
 * Later calls never enter the loader, even for a function that the driver lacks.
 * The driver is never loaded here: that is the program's business, and the machine may have none. */
void *driver_function(enum call call) {
    static void *functions[CALLS];
    static bool is_looked_up[2];
    bool *is_done = &is_looked_up[is_nvml(call)];
    if (!__atomic_load_n(is_done, __ATOMIC_ACQUIRE) && real_dlsym()) {
        const char *library = is_nvml(call) ? "libnvidia-ml.so.1" : "libcuda.so.1";
        void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
        for (enum call other = 0; handle && other < CALLS; other++)
            if (is_nvml(other) == is_nvml(call))
                __atomic_store_n(&functions[other], real_dlsym()(handle, symbols[other]),
                                 __ATOMIC_RELAXED);
        if (handle) __atomic_store_n(is_done, true, __ATOMIC_RELEASE);
        /* The program must not take a failed lookup of the limiter's for an error of its own. */
        dlerror();
    }
    return __atomic_load_n(&functions[call], __ATOMIC_RELAXED);
}

void *thread_function(const char *symbol) {
    void *found = real_dlsym()(RTLD_DEFAULT, symbol);
    /* Before glibc 2.34, a program has libpthread in its global scope only if it links to it. */
    void *handle = found ? NULL : dlopen("libpthread.so.0", RTLD_NOW);
    if (handle) found = real_dlsym()(handle, symbol);
    dlerror();
    return found;
}
