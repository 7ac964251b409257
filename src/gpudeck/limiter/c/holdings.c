/* What this process holds, by the pointer or handle that the driver gave it. */
#include <stdlib.h>
#include <string.h>

#include "limiter.h"

#define BUCKET_BITS 12
#define BUCKETS (1 << BUCKET_BITS)

/* Memory from cuMemCreate lasts until its last handle is released and its last mapping is gone. */
struct block {
    struct reservation charged;
    unsigned references;
};

struct holding {
    struct holding *next;
    enum kind kind;
    uint64_t key, size;
    void *owner;
    struct block *block;
};

static struct holding *buckets[BUCKETS];

static struct holding **bucket_of(uint64_t key) {
    return &buckets[key * 0x9e3779b97f4a7c15u >> (64 - BUCKET_BITS)];
}

static void push(struct holding **list, struct holding *holding) {
    holding->next = *list;
    *list = holding;
}

static struct holding *pop(struct holding **list) {
    struct holding *first = *list;
    *list = first->next;
    first->next = NULL;
    return first;
}

static struct holding **place_of(enum kind kind, uint64_t key) {
    struct holding **place = bucket_of(key);
    while (*place && ((*place)->kind != kind || (*place)->key != key)) place = &(*place)->next;
    return place;
}

void cancel(struct reservation reservation) {
    if (reservation.card) ledger_correct(reservation.card, reservation.bytes, 0);
}

void hold(struct reservation reservation, enum kind kind, uint64_t key, uint64_t size, void *owner) {
    if (!reservation.card) return;
    struct holding *holding = malloc(sizeof *holding);
    struct block *block = malloc(sizeof *block);
    if (!holding || !block) {
        free(holding);
        free(block);
        return cancel(reservation);
    }
    *block = (struct block){reservation, 1};
    *holding = (struct holding){NULL, kind, key, size, owner, block};
    lock(STATE);
    push(bucket_of(key), holding);
    unlock(STATE);
}

static struct holding *spanning(enum kind kind, uint64_t key) {
    struct holding *found = *place_of(kind, key);
    for (int n = 0; !found && kind == MAPPING && n < BUCKETS; n++)
        for (struct holding *each = buckets[n]; each; each = each->next)
            if (each->kind == kind && key - each->key < each->size) found = each;
    return found;
}

void hold_again(enum kind from_kind, uint64_t from_key, enum kind kind, uint64_t key, uint64_t size) {
    lock(STATE);
    struct holding *source = spanning(from_kind, from_key);
    struct holding *holding = source ? malloc(sizeof *holding) : NULL;
    if (holding) {
        *holding = (struct holding){NULL, kind, key, size, NULL, source->block};
        __atomic_add_fetch(&holding->block->references, 1, __ATOMIC_RELAXED);
        push(bucket_of(key), holding);
    }
    unlock(STATE);
}

struct holding *take(enum kind kind, uint64_t key) {
    lock(STATE);
    struct holding **place = place_of(kind, key), *taken = *place ? pop(place) : NULL;
    unlock(STATE);
    return taken;
}

static struct holding *take_all(void *owner, uint64_t start, uint64_t size) {
    struct holding *taken = NULL;
    lock(STATE);
    for (int n = 0; n < BUCKETS; n++)
        for (struct holding **place = &buckets[n], *each; (each = *place);)
            if (owner ? each->owner == owner : each->kind == MAPPING && each->key - start < size)
                push(&taken, pop(place));
            else
                place = &each->next;
    unlock(STATE);
    return taken;
}

struct holding *take_mappings(uint64_t start, uint64_t size) { return take_all(NULL, start, size); }
struct holding *take_owned(void *owner) { return take_all(owner, 0, 0); }

CUresult settle(struct holding *taken, CUresult result) {
    while (taken) {
        struct holding *holding = pop(&taken);
        if (result != CUDA_SUCCESS) {
            lock(STATE);
            push(bucket_of(holding->key), holding);
            unlock(STATE);
            continue;
        }
        if (!__atomic_sub_fetch(&holding->block->references, 1, __ATOMIC_ACQ_REL)) {
            cancel(holding->block->charged);
            free(holding->block);
        }
        free(holding);
    }
    return result;
}

uint64_t outlive_pool(void *pool) {
    uint64_t total_bytes = 0;
    lock(STATE);
    for (int n = 0; n < BUCKETS; n++)
        for (struct holding *each = buckets[n]; each; each = each->next)
            if (each->owner == pool) {
                total_bytes += each->block->charged.bytes = each->size;
                each->owner = NULL;
            }
    unlock(STATE);
    return total_bytes;
}

/* Nothing is freed: another thread may have been halfway through a list at the fork. */
static void forget(void) { memset(buckets, 0, sizeof buckets); }
AFTER_FORK(forget);
