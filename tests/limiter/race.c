/* Processes, each with two threads, allocate and free under one limit, while some fork and some are
 * killed. It prints what happened, and what is free at the start and at the end. */
#include <cuda.h>
#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROCESSES 64
#define ROUNDS 150
#define MIB (1ULL << 20)

static struct { int granted, refused, forked; } *counts;
static CUcontext context;

static void count(int *counter) { __atomic_add_fetch(counter, 1, __ATOMIC_RELAXED); }

static int succeeds(CUresult result) {
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY) abort();
    count(result ? &counts->refused : &counts->granted);
    return !result;
}

static void *churn(void *seed) {
    unsigned state = (unsigned)(size_t)seed;
    CUmemAllocationProp on_card = {CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE}};
    cuCtxSetCurrent(context);
    for (int round = 0; round < ROUNDS; round++) {
        size_t bytes = (1 + rand_r(&state) % 128) * 2 * MIB;
        CUdeviceptr held;
        int is_virtual = rand_r(&state) % 2;
        if (!succeeds(is_virtual ? cuMemCreate(&held, bytes, &on_card, 0) : cuMemAlloc(&held, bytes))) continue;
        usleep(rand_r(&state) % 2000);
        if (is_virtual ? cuMemRelease(held) : cuMemFree(held)) abort();
    }
    return NULL;
}

static void work(int forks) {
    CUdeviceptr kept;
    if (cuInit(0)) abort();
    while (cuDevicePrimaryCtxRetain(&context, 0)) usleep(20000);
    cuCtxSetCurrent(context);
    succeeds(cuMemAlloc(&kept, 8 * MIB));
    if (forks && !fork()) count(&counts->forked), work(0);
    pthread_t other;
    pthread_create(&other, NULL, churn, (void *)(size_t)getpid());
    churn((void *)(size_t)~getpid());
    pthread_join(other, NULL);
    _exit(0);
}

static size_t free_mib(void) {
    size_t free_bytes, total;
    if (cuMemGetInfo(&free_bytes, &total)) abort();
    return free_bytes / MIB;
}

static int has_limiters_name(const char *comm_path) {
    char name[32] = "";
    FILE *comm = fopen(comm_path, "r");
    if (!comm || !fgets(name, sizeof name, comm)) abort();
    fclose(comm);
    return !strcmp(name, "gpudeck-limiter\n");
}

/* AddressSanitizer holds its allocator's lock while a thread starts, and a child that is forked at
 * that moment hangs. The limiter's thread has started once it has named itself. */
static void wait_for_limiters_thread(void) {
    glob_t threads;
    if (glob("/proc/self/task/*/comm", 0, NULL, &threads)) abort();
    while (threads.gl_pathc == 2 && !has_limiters_name(threads.gl_pathv[0]) && !has_limiters_name(threads.gl_pathv[1]))
        usleep(1000);
    globfree(&threads);
}

int main(void) {
    counts = mmap(NULL, sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) abort();
    size_t before_mib = free_mib();
    wait_for_limiters_thread();
    pid_t workers[PROCESSES];
    for (int n = 0; n < PROCESSES; n++)
        if (!(workers[n] = fork())) work(n % 4 == 0);
    for (int n = 0; n < PROCESSES; n += 3) usleep(5000), kill(workers[n], SIGKILL);
    int killed = 0, failed = 0;
    for (int status; wait(&status) > 0;) killed += status == SIGKILL, failed += status && status != SIGKILL;
    printf("{\"before\": %zu, \"after\": %zu, \"granted\": %d, \"refused\": %d, \"forked\": %d, \"killed\": %d, \"failed\": %d}\n",
           before_mib, free_mib(), counts->granted, counts->refused, counts->forked, killed, failed);
}
