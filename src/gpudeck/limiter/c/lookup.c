/* A program finds the driver by linking to it, by dlsym, or by cuGetProcAddress.
 * Each way leads to the wrappers, and only for functions that the driver really has. */
#include <dlfcn.h>
#include <string.h>

#include "limiter.h"

/* The sanitizers call dlsym before they are ready for instrumented code. */
#define EARLY __attribute__((no_sanitize("address", "undefined", "thread")))

#pragma weak dlvsym

typedef void *Lookup(void *handle, const char *symbol);

static const struct entry {
    const char *symbol, *name;
    int since;
    bool is_per_thread;
    void *wrapper;
} entries[CALLS] = {
#define WRAPPED(symbol, name, since, stream, parameters) \
    [CALL_##symbol] = {#symbol, #name, since, sizeof #stream > 1, symbol},
#define OTHER(symbol, ...) [CALL_##symbol] = {#symbol, "", 0, false, NULL},
    WRAPPED_CUDA(WRAPPED) WRAPPED_NVML(WRAPPED) OTHER_CUDA(OTHER) OTHER_NVML(OTHER)
};

EARLY static Lookup *real_dlsym(void) {
    static Lookup *known;
    Lookup *found = __atomic_load_n(&known, __ATOMIC_RELAXED);
    if (!found && dlvsym) {
        found = dlvsym(RTLD_NEXT, "dlsym", OLDEST_GLIBC);
        __atomic_store_n(&known, found, __ATOMIC_RELAXED);
    }
    return found;
}

static bool is_nvml(enum call call) { return *entries[call].symbol == 'n'; }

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
                __atomic_store_n(&functions[other], real_dlsym()(handle, entries[other].symbol),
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

static enum call wrapped_as(const char *symbol) {
    enum call call = 0;
    while (call < CALLS && !(entries[call].wrapper && !strcmp(entries[call].symbol, symbol))) call++;
    return call;
}

static void *look_up_wrapped(void *handle, const char *symbol) {
    enum call call = wrapped_as(symbol);
    void *real = driver_function(call), *wrapper = entries[call].wrapper;
    void *found = real_dlsym()(handle, symbol);
    /* Programs probe for the driver this way, and our own symbol must not make them see one. */
    if (found == wrapper && !real) return real_dlsym()(RTLD_NEXT, symbol);
    return found && found == real ? wrapper : found;
}

EARLY __attribute__((used)) Lookup *route_lookup(const char *symbol) {
    bool may_be_wrapped = symbol && ((symbol[0] == 'c' && symbol[1] == 'u' && symbol[2] < 'a') ||
                                     (symbol[0] == 'n' && symbol[1] == 'v' && symbol[2] == 'm'));
    return may_be_wrapped && wrapped_as(symbol) < CALLS ? look_up_wrapped : real_dlsym();
}

/* dlsym tells what RTLD_NEXT means by its return address, so it has to be jumped to, not called.
 * It is exported under glibc's versions only, which keeps it from programs that use musl. */
__asm__(".pushsection .text\n"
        ".p2align 4\n"
        ".globl gpudeck_dlsym, gpudeck_dlsym_2_34\n"
        ".type gpudeck_dlsym, %function\n"
        ".type gpudeck_dlsym_2_34, %function\n"
        ".symver gpudeck_dlsym, dlsym@" OLDEST_GLIBC "\n"
        ".symver gpudeck_dlsym_2_34, dlsym@GLIBC_2.34\n"
        "gpudeck_dlsym:\n"
        "gpudeck_dlsym_2_34:\n"
#if defined(__x86_64__)
        "    endbr64\n"
        "    push %rdi\n"
        "    push %rsi\n"
        "    push %rsi\n" /* once more, to align the stack */
        "    mov %rsi, %rdi\n"
        "    call route_lookup\n"
        "    pop %rsi\n"
        "    pop %rsi\n"
        "    pop %rdi\n"
        "    jmp *%rax\n"
#elif defined(__aarch64__)
        "    hint #34\n" /* bti c */
        "    stp x29, x30, [sp, #-32]!\n"
        "    stp x0, x1, [sp, #16]\n"
        "    mov x0, x1\n"
        "    bl route_lookup\n"
        "    mov x16, x0\n"
        "    ldp x0, x1, [sp, #16]\n"
        "    ldp x29, x30, [sp], #32\n"
        "    br x16\n"
#endif
        ".popsection\n");

/* The row that the driver chooses too: the latest, in the per-thread form if asked and there is one. */
static enum call chosen(const char *name, int version, cuuint64_t flags) {
    bool wants_per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    enum call best = CALLS;
    for (enum call call = 0; call < CALLS; call++) {
        const struct entry *each = &entries[call];
        if (each->since && each->since <= version && !strcmp(each->name, name) &&
            (wants_per_thread || !each->is_per_thread))
            best = call;
    }
    return best;
}

static void wrap(const char *name, void **function, int version, cuuint64_t flags) {
    enum call call = chosen(name, version, flags);
    if (call == CALLS || !*function || !driver_function(call)) return;
    void *known = *function;
    if (version > NEWEST_KNOWN_CUDA)
        CUDA(cuGetProcAddress_v2, name, &known, NEWEST_KNOWN_CUDA, flags, NULL);
    if (known == *function)
        *function = entries[call].wrapper;
    else
        tell_user("gpudeck: this driver has a newer %s than the limiter knows, so it is not counted\n",
                  name);
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    CUresult result = CUDA(cuGetProcAddress, name, function, version, flags);
    if (result == CUDA_SUCCESS) wrap(name, function, version, flags);
    return result;
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    CUresult result = CUDA(cuGetProcAddress_v2, name, function, version, flags, status);
    if (result == CUDA_SUCCESS) wrap(name, function, version, flags);
    return result;
}
