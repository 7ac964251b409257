/* Drives cards.c alone, so that a sanitizer can watch it. It prints each argument's limit. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "limiter.h"

void lock(enum mutex mutex) { (void)mutex; }
void unlock(enum mutex mutex) { (void)mutex; }
void *driver_function(enum call call) { return (void)call, NULL; }
int open_beside(const char *name, int flags) { return open(name, flags); }

int main(int count, char **names) {
    for (int n = 1; n < count; n++) {
        /* On the heap, where a read past its end is caught. */
        char *name = strdup(names[n]);
        struct card *card = card_named(name);
        printf("%llu\n", card ? (unsigned long long)card->limit_bytes : 0);
        __builtin_free(name);
    }
}
