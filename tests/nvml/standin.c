/* A stand-in for libnvidia-ml. Each call reads the cards afresh from the file that
 * $STANDIN_NVML_STATE names, so a test can change them under a running agent. See standin.py.
 * Where $STANDIN_NVML_DEVICES names a folder, it lists only the cards whose device is in there, as
 * the real library does in a container. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6,
       INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, TIMEOUT = 10, FUNCTION_NOT_FOUND = 13, GPU_IS_LOST = 15, HANGS = -1 };
#define MIB (1LL << 20)
#define MOST 64
#define MOST_SLICES 7
/* Without the mig/monitor capability, a caller sees the mode and no slices. */
enum { MIG_OFF, MIG_ON, MIG_HIDDEN };

typedef struct {
    char uuid[64], model[64];
    int bus, mig, error, memory_error, memory_v2_error, linked_bus, recovery, numa_node;
    long long total, reserved, used;
} Card;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { void *card; unsigned long long type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;

typedef struct {
    int cards, processes, xids;
    Card card[MOST], slice[MOST][MOST_SLICES];
    struct { int card; unsigned pid; long long mib; } process[MOST];
    struct { int card, code; } xid[MOST];
} State;

static int has_device(int minor) {
    const char *folder = getenv("STANDIN_NVML_DEVICES");
    char path[4096];
    if (!folder) return 1;
    snprintf(path, sizeof path, "%s/nvidia%d", folder, minor);
    return !access(path, F_OK);
}

static int load(State *s) {
    const char *path = getenv("STANDIN_NVML_STATE");
    FILE *file = path ? fopen(path, "r") : NULL;
    if (!file) return DRIVER_NOT_LOADED;
    memset(s, 0, sizeof *s);
    int minor = 0;
    for (char line[256]; fgets(line, sizeof line, file) && s->cards < MOST;) {
        Card *c = &s->card[s->cards];
        s->cards += sscanf(line, "card %63s %d %lld %lld %lld %d %d %d %d %d %d %d %63[^\n]", c->uuid,
                           &c->bus, &c->total, &c->reserved, &c->used, &c->mig, &c->error,
                           &c->memory_error, &c->memory_v2_error, &c->linked_bus, &c->recovery,
                           &c->numa_node, c->model) == 13 && has_device(minor++);
        Card part = {.linked_bus = -1, .numa_node = -1};
        int parent, number;
        if (sscanf(line, "slice %d %d %63s %lld %lld %63[^\n]", &parent, &number, part.uuid, &part.total,
                   &part.used, part.model) == 6)
            s->slice[parent][number] = part;
        s->processes += sscanf(line, "process %d %u %lld", &s->process[s->processes].card,
                               &s->process[s->processes].pid, &s->process[s->processes].mib) == 3;
        s->xids += sscanf(line, "xid %d %d", &s->xid[s->xids].card, &s->xid[s->xids].code) == 2;
    }
    fclose(file);
    return SUCCESS;
}

/* A handle is the card's index plus one. A slice's also has its number plus one, times 256. */
static int index_of(void *handle) { return (int)(intptr_t)handle % 256 - 1; }
static int slice_of(void *handle) { return (int)(intptr_t)handle / 256 - 1; }

static int look(void *handle, State *s, Card **card) {
    for (;; usleep(50000)) {
        int error = load(s);
        if (error) return error;
        if (index_of(handle) >= s->cards) return INVALID_ARGUMENT;
        *card = &s->card[index_of(handle)];
        if ((*card)->error == HANGS) continue;
        if ((*card)->error || slice_of(handle) < 0) return (*card)->error;
        *card = &s->slice[index_of(handle)][slice_of(handle)];
        return *(*card)->uuid ? SUCCESS : INVALID_ARGUMENT;
    }
}

#define WITH_CARD State s; Card *c; int error = look(handle, &s, &c); if (error) return error

static int xids_delivered;
static int registered[MOST];

const char *nvmlErrorString(int error) { return error == GPU_IS_LOST ? "GPU is lost" : "Error"; }

int nvmlInitWithFlags(unsigned flags) { State s; return load(&s); }

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlDeviceGetCount_v2(unsigned *count) {
    State s;
    int error = load(&s);
    if (!error) *count = s.cards;
    return error;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **out) {
    void *handle = *out = (void *)(intptr_t)(index + 1);
    WITH_CARD;
    return SUCCESS;
}

int nvmlDeviceGetUUID(void *handle, char *out, unsigned size) {
    WITH_CARD;
    snprintf(out, size, "%s", c->uuid);
    return SUCCESS;
}

int nvmlDeviceGetName(void *handle, char *out, unsigned size) {
    WITH_CARD;
    snprintf(out, size, "%s", c->model);
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(void *handle, Pci *out) {
    WITH_CARD;
    *out = (Pci){.bus = c->bus};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(void *handle, Memory *out) {
    WITH_CARD;
    long long used = c->used + c->reserved;
    *out = (Memory){c->total * MIB, (c->total - used) * MIB, used * MIB};
    return c->mig == MIG_HIDDEN ? NO_PERMISSION : c->memory_error;
}

int nvmlDeviceGetMemoryInfo_v2(void *handle, MemoryV2 *out) {
    WITH_CARD;
    long long free = c->total - c->reserved - c->used;
    *out = (MemoryV2){out->version, c->total * MIB, c->reserved * MIB, free * MIB, c->used * MIB};
    if (c->mig == MIG_HIDDEN) return NO_PERMISSION;
    return c->memory_error ? c->memory_error : c->memory_v2_error;
}

/* A process that has loaded the stand-in for CUDA also sees the processes that really use it. */
static void add_cuda_processes(State *s, int card) {
    void *cuda = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    int (*list)(int, unsigned *, long long *, int) = cuda ? dlsym(cuda, "standin_processes") : NULL;
    unsigned pids[MOST];
    long long mibs[MOST];
    for (int n = 0, count = list ? list(card, pids, mibs, MOST - s->processes) : 0; n < count; n++)
        s->process[s->processes++] = (__typeof__(*s->process)){card, pids[n], mibs[n]};
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, Process *out) {
    WITH_CARD;
    add_cuda_processes(&s, index_of(handle));
    unsigned room = *count;
    *count = 0;
    for (int n = 0; n < s.processes; n++) {
        /* A card lists the processes of all its slices. */
        int own = s.process[n].card;
        if (slice_of(handle) < 0 ? own % 256 != index_of(handle) : own != (intptr_t)handle - 1) continue;
        unsigned long long used = s.process[n].mib < 0 ? ~0ULL : (unsigned long long)s.process[n].mib * MIB;
        if (*count < room) out[*count] = (Process){s.process[n].pid, used, 0, 0};
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

/* Every process is in both lists, as one that both computes and draws would be. */
int nvmlDeviceGetGraphicsRunningProcesses_v3(void *handle, unsigned *count, Process *out) {
    return nvmlDeviceGetComputeRunningProcesses_v3(handle, count, out);
}

/* The driver's other answers come from files beside the state: see standin.py. */
static int number_in(const char *name, long long *number) {
    char path[4096];
    snprintf(path, sizeof path, "%s.%s", getenv("STANDIN_NVML_STATE"), name);
    FILE *file = fopen(path, "r");
    int found = file && fscanf(file, "%lld", number) == 1;
    if (file) fclose(file);
    return found;
}

int nvmlSystemGetCudaDriverVersion(int *version) {
    long long number = 13000;
    number_in("cuda", &number);
    return *version = number, SUCCESS;
}

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    long long number = 580;
    number_in("driver", &number);
    return snprintf(version, size, "%lld.65.06", number), SUCCESS;
}

int nvmlDeviceGetUtilizationRates(void *handle, unsigned out[2]) {
    WITH_CARD;
    long long percent;
    if (c->mig || slice_of(handle) >= 0) return NOT_SUPPORTED;
    return number_in("busy", &percent) ? (out[0] = percent, SUCCESS) : NOT_SUPPORTED;
}

typedef struct { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; } Sample;

/* The first process does all of the work. */
int nvmlDeviceGetProcessUtilization(void *handle, Sample *out, unsigned *count, unsigned long long since) {
    WITH_CARD;
    long long percent;
    if (c->mig || slice_of(handle) >= 0 || !number_in("busy", &percent)) return NOT_SUPPORTED;
    if (!percent) return NOT_FOUND;
    *count = 1;
    return out ? (*out = (Sample){s.process[0].pid, since + 1, percent}, SUCCESS) : INSUFFICIENT_SIZE;
}

typedef struct { const char *cgroup; unsigned long long soft, hard, used; } Limits;

int nvmlDeviceGetMemoryLimits_v1(void *handle, Limits *limits) {
    long long number;
    if (!number_in("cuda", &number) || number < 13040) return FUNCTION_NOT_FOUND;
    if (!number_in(strrchr(limits->cgroup, '/') + 1, &number)) return NOT_FOUND;
    return limits->hard = number * MIB, SUCCESS;
}

int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
    WITH_CARD;
    *current = *pending = 1;
    return c->mig ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count) {
    WITH_CARD;
    return *count = c->mig ? MOST_SLICES : 0, SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned number, void **out) {
    WITH_CARD;
    if (slice_of(handle) >= 0 || number >= MOST_SLICES) return INVALID_ARGUMENT;
    if (!c->mig) return NOT_SUPPORTED;
    if (c->mig == MIG_HIDDEN || !*s.slice[index_of(handle)][number].uuid) return NOT_FOUND;
    return *out = (void *)((intptr_t)handle + 256 * (number + 1)), SUCCESS;
}

typedef struct { unsigned id, scope; long long time, latency; int type, result; union { unsigned ui; double d; } value; } Field;
enum { RECOVERY_ACTION_FIELD = 230, UNSIGNED_INT = 1 };

/* A field that the driver lacks fails by itself, and leaves its value undefined. */
int nvmlDeviceGetFieldValues(void *handle, int count, Field *fields) {
    WITH_CARD;
    for (Field *field = fields; field < fields + count; field++) {
        int is_known = field->id == RECOVERY_ACTION_FIELD && c->recovery >= 0;
        field->type = UNSIGNED_INT;
        field->result = is_known ? SUCCESS : NOT_SUPPORTED;
        field->value.ui = is_known ? c->recovery : 1;
    }
    return SUCCESS;
}

int nvmlDeviceGetNumaNodeId(void *handle, unsigned *node) {
    WITH_CARD;
    return c->numa_node < 0 ? NOT_SUPPORTED : (*node = c->numa_node, SUCCESS);
}

/* A card has at most one link: to the card on a bus, or to a switch. */
enum { NO_LINK = -1, TO_A_SWITCH = -2 };

int nvmlDeviceGetNvLinkState(void *handle, unsigned link, unsigned *active) {
    WITH_CARD;
    *active = 1;
    return c->linked_bus == NO_LINK ? NOT_SUPPORTED : link ? INVALID_ARGUMENT : SUCCESS;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void *handle, unsigned link, unsigned *type) {
    WITH_CARD;
    *type = c->linked_bus == TO_A_SWITCH ? 2 : 0;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void *handle, unsigned link, Pci *out) {
    WITH_CARD;
    *out = (Pci){.bus = c->linked_bus};
    return SUCCESS;
}

int nvmlEventSetCreate(void **set) {
    State s;
    int error = load(&s);
    xids_delivered = error ? 0 : s.xids;
    memset(registered, 0, sizeof registered);
    *set = registered;
    return error;
}

int nvmlDeviceRegisterEvents(void *handle, unsigned long long types, void *set) {
    WITH_CARD;
    registered[index_of(handle)] = (types & 8) != 0;
    return SUCCESS;
}

int nvmlEventSetWait_v2(void *set, Event *out, unsigned timeout_ms) {
    State s;
    int error = load(&s);
    while (!error && xids_delivered < s.xids) {
        int card = s.xid[xids_delivered].card, code = s.xid[xids_delivered++].code;
        *out = (Event){(void *)(intptr_t)(card + 1), 8, code, 0, 0};
        if (registered[card]) return SUCCESS;
    }
    return error ? error : TIMEOUT;
}
