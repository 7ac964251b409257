/* Repairs libraries that keep the driver's functions in exported variables of the same names.
 *
 * Such a library declares `CUresult (*cuMemAlloc_v2)(...)`, as cuew does. The loader binds that name
 * to the limiter's function, so a store to the variable would hit the limiter's code and crash.
 * This file points each such reference back at the variable that it has without the limiter. The
 * library then fills its variable through dlsym, so its calls are still limited. */
#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "limiter.h"

/* musl lacks dladdr1, and must still be able to load the library. */
#pragma weak dladdr1

#if defined(__x86_64__)
#define COPY_RELOCATION R_X86_64_COPY
#else
#define COPY_RELOCATION R_AARCH64_COPY
#endif

/* An object is the program or a library. Its position counts from 0, in the order of loading. */
struct object {
    long position;
    Elf64_Addr base;
    const char *path;
    const Elf64_Phdr *segments;
    int segment_count;
};

/* A reference is a place in an object that the loader has filled from one of the wrappers. */
struct reference {
    void **slot;
    const char *name;
    bool is_untyped; /* A library that was linked without the name's definition has no type for it. */
    bool is_copy;    /* A program has its own copy of a library's variable. */
};

/* This is the loader's count of loads at the last scan. */
static unsigned long long loads_scanned;

EARLY static const Elf64_Phdr *segment_of(const struct object *object, unsigned type,
                                          const void *address) {
    for (int n = 0; n < object->segment_count; n++) {
        const Elf64_Phdr *segment = &object->segments[n];
        if (segment->p_type == type &&
            (!address || (uintptr_t)address - object->base - segment->p_vaddr < segment->p_memsz))
            return segment;
    }
    return NULL;
}

EARLY static uintptr_t dynamic_value(const struct object *object, Elf64_Sxword tag) {
    const Elf64_Phdr *segment = segment_of(object, PT_DYNAMIC, NULL);
    if (!segment) return 0;
    for (const Elf64_Dyn *entry = (void *)(object->base + segment->p_vaddr); entry->d_tag; entry++)
        if (entry->d_tag == tag) return entry->d_un.d_val;
    return 0;
}

/* glibc adds the base to these addresses, unless the dynamic section is read-only. */
EARLY static const void *dynamic_table(const struct object *object, Elf64_Sxword tag) {
    uintptr_t address = dynamic_value(object, tag);
    return (void *)(address && address < object->base ? object->base + address : address);
}

EARLY static void *wrapper_named(const char *name) {
#define WRAPPER(symbol, ...) [CALL_##symbol] = symbol,
    static void *const wrappers[CALLS] = {WRAPPED_CUDA(WRAPPER) WRAPPED_NVML(WRAPPER)};
    for (enum call call = 0; may_be_wrapped(name) && call < CALLS; call++)
        if (!strcmp(symbols[call], name)) return wrappers[call];
    return NULL;
}

/* Finds the object's next reference, from relocation number `*next` on. */
EARLY static bool next_reference(const struct object *object, size_t *next, struct reference *found) {
    const Elf64_Rela *relocations = dynamic_table(object, DT_RELA);
    const Elf64_Sym *symbol_table = dynamic_table(object, DT_SYMTAB);
    const char *names = dynamic_table(object, DT_STRTAB);
    if (!relocations || !symbol_table || !names) return false;
    size_t count = dynamic_value(object, DT_RELASZ) / sizeof *relocations;
    /* Most relocations name no symbol, and the linker puts those first. */
    if (!*next) *next = dynamic_value(object, DT_RELACOUNT);
    while (*next < count) {
        const Elf64_Rela *relocation = &relocations[(*next)++];
        const Elf64_Sym *symbol = &symbol_table[ELF64_R_SYM(relocation->r_info)];
        bool is_untyped = ELF64_ST_TYPE(symbol->st_info) == STT_NOTYPE;
        if (!is_untyped && ELF64_ST_TYPE(symbol->st_info) != STT_OBJECT) continue;
        void *wrapper = wrapper_named(names + symbol->st_name);
        if (!wrapper) continue;
        *found = (struct reference){(void **)(object->base + relocation->r_offset),
                                    names + symbol->st_name, is_untyped,
                                    ELF64_R_TYPE(relocation->r_info) == COPY_RELOCATION};
        if (!memcmp(found->slot, found->is_copy ? wrapper : &wrapper, sizeof wrapper)) return true;
    }
    return false;
}

/* A search finds the first object, from position `from` on, that meets its conditions. */
struct search {
    long from;
    bool needs_reference;
    const void *needs_address;
    long visited;
    struct object found;
};

/* No object is unloaded while this callback runs, but the callback must not enter the loader. */
EARLY static int visit(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    struct search *search = data;
    search->found = (struct object){search->visited++, info->dlpi_addr, info->dlpi_name,
                                    info->dlpi_phdr, info->dlpi_phnum};
    size_t next = 0;
    struct reference reference;
    return search->found.position >= search->from &&
           (!search->needs_address || segment_of(&search->found, PT_LOAD, search->needs_address)) &&
           (!search->needs_reference || next_reference(&search->found, &next, &reference));
}

EARLY static bool find_object(struct search search, struct object *found) {
    bool is_found = dl_iterate_phdr(visit, &search);
    *found = search.found;
    return is_found;
}

static void **variable_in(void *handle, const char *name) {
    void *address = real_dlsym()(handle, name);
    Dl_info library;
    const Elf64_Sym *symbol = NULL;
    if (!address || !dladdr1(address, &library, (void **)&symbol, RTLD_DL_SYMENT)) return NULL;
    return symbol && ELF64_ST_TYPE(symbol->st_info) == STT_OBJECT ? address : NULL;
}

/* The loader searches the global scope, and then the library that dlopen was asked for, with its
 * dependencies. That library is at position `first`, or a little later if a dlopen has failed. */
static void **variable_for(const struct reference *reference, long first, long own_position) {
    void **variable = variable_in(RTLD_NEXT, reference->name);
    /* An untyped name is usually a function. Searching on for it would reach a dependency, and
     * opening a dependency would run its constructors too early. */
    long last = reference->is_untyped ? first : own_position;
    struct object root;
    for (long position = first; !variable && position <= last; position++) {
        if (!find_object((struct search){.from = position}, &root) || !*root.path) break;
        void *handle = dlopen(root.path, RTLD_LAZY | RTLD_NOLOAD);
        if (!handle) continue;
        variable = variable_in(handle, reference->name);
        dlclose(handle);
    }
    dlerror();
    return variable;
}

static void store(const struct object *object, void **slot, void *value) {
    const Elf64_Phdr *loaded = segment_of(object, PT_LOAD, slot);
    if (!loaded || !(loaded->p_flags & PF_W)) return;
    /* The loader has made the RELRO segment read-only, except for a last page that it only starts. */
    const Elf64_Phdr *relro = segment_of(object, PT_GNU_RELRO, slot);
    uintptr_t page_bytes = getpagesize(), page = (uintptr_t)slot & -page_bytes;
    bool is_sealed = relro && page + page_bytes <= object->base + relro->p_vaddr + relro->p_memsz;
    lock(STATE);
    if (!is_sealed || !mprotect((void *)page, page_bytes, PROT_READ | PROT_WRITE)) {
        memcpy(slot, &value, sizeof value);
        if (is_sealed) mprotect((void *)page, page_bytes, PROT_READ);
    }
    unlock(STATE);
}

static void repair(const struct object *object, long first) {
    struct reference reference;
    for (size_t next = 0; real_dlsym() && next_reference(object, &next, &reference);) {
        void **variable = variable_for(&reference, first, object->position);
        if (variable) store(object, reference.slot, reference.is_copy ? *variable : variable);
    }
}

struct census {
    unsigned long long loads;
    long objects;
};

EARLY static int count_object(struct dl_phdr_info *info, size_t size, void *data) {
    (void)size;
    struct census *census = data;
    census->loads = info->dlpi_adds;
    census->objects++;
    return census->loads == __atomic_load_n(&loads_scanned, __ATOMIC_RELAXED);
}

/* The start-up code of every ordinary library calls this name, which is meant for a profiler, if
 * anything defines it. The call comes after relocation and before the library's constructors, so
 * no code of the library has yet read a variable. */
EARLY EXPORTED void __gmon_start__(void) {
    struct census census = {0};
    if (dl_iterate_phdr(count_object, &census)) return;
    long loads = census.loads - __atomic_exchange_n(&loads_scanned, census.loads, __ATOMIC_RELAXED);
    /* The loader adds new objects at the end of its list. */
    long first = loads < census.objects ? census.objects - loads : 0;
    struct object object = {.position = first - 1};
    while (find_object((struct search){.from = object.position + 1, .needs_reference = true}, &object))
        repair(&object, first);
}

/* A program that is built for a profiler defines the name above itself. */
EARLY __attribute__((constructor)) static void repair_at_start(void) { __gmon_start__(); }

void repair_variables_of(const void *code) {
    struct census census = {0};
    struct object object;
    if (!dl_iterate_phdr(count_object, &census) &&
        find_object((struct search){.needs_address = code, .needs_reference = true}, &object))
        repair(&object, object.position);
}
