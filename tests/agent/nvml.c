/* A stand-in for libnvidia-ml.so.1, driven by the file that STANDIN_NVML names. It is read at each count.
 *
 * First line:  the status of initialisation
 * Each other:  STATUS TOTAL_BYTES RESERVED_BYTES UUID MODEL   (STATUS is that of the memory query)
 * A UUID that ends in @N is on NUMA node N, and NVLink joins it to the others that end so.
 */
#include <stdio.h>
#include <string.h>
#include <stdlib.h>

enum { OK = 0, INVALID_ARGUMENT = 2, DRIVER_NOT_LOADED = 9, VERSION_MISMATCH = 25, MAX_CARDS = 64 };

struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

static struct card {
    int status;
    unsigned long long total, reserved;
    char uuid[96], model[96];
} cards[MAX_CARDS];
static unsigned count;

static int load(void) {
    const char *path = getenv("STANDIN_NVML");
    FILE *file = path ? fopen(path, "r") : NULL;
    int status = DRIVER_NOT_LOADED;
    count = 0;
    if (!file) return status;
    if (fscanf(file, "%d", &status) == 1)
        for (struct card *c = cards; count < MAX_CARDS; c++, count++)
            if (fscanf(file, "%d %llu %llu %95s %95[^\n]", &c->status, &c->total, &c->reserved, c->uuid,
                       c->model) != 5)
                break;
    fclose(file);
    return status;
}

int nvmlInitWithFlags(unsigned flags) { (void)flags; return load(); }

const char *nvmlErrorString(int status) { (void)status; return "Stand-in Error"; }

int nvmlDeviceGetCount_v2(unsigned *out) {
    int status = load();
    *out = count;
    return status;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **out) {
    if (index >= count) return INVALID_ARGUMENT;
    *out = &cards[index];
    return OK;
}

int nvmlDeviceGetUUID(struct card *card, char *out, unsigned size) {
    snprintf(out, size, "%s", card->uuid);
    return OK;
}

int nvmlDeviceGetName(struct card *card, char *out, unsigned size) {
    snprintf(out, size, "%s", card->model);
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(struct card *card, struct memory *out) {
    if (out->version != (2u << 24 | sizeof *out)) return VERSION_MISMATCH;
    out->total = card->total;
    out->reserved = card->reserved;
    out->used = 1 << 20;
    out->free = card->total - card->reserved - out->used;
    return card->status;
}

static int group(struct card *card) {
    const char *mark = strchr(card->uuid, '@');
    return mark ? atoi(mark + 1) : -1;
}

int nvmlDeviceGetMemoryAffinity(struct card *card, unsigned size, unsigned long *set, unsigned scope) {
    if (size < 1 || scope != 0 || group(card) < 0) return INVALID_ARGUMENT;
    *set = 1ul << group(card);
    return OK;
}

int nvmlDeviceGetP2PStatus(struct card *one, struct card *other, int capability, int *status) {
    enum { NVLINK = 2, P2P_NOT_SUPPORTED = 5 };
    *status = capability == NVLINK && group(one) >= 0 && group(one) == group(other) ? OK : P2P_NOT_SUPPORTED;
    return OK;
}
