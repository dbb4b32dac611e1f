/* A stand-in for libnvidia-ml.so.1, driven by the file that STANDIN_NVML names. It is read at each count.
 *
 * First line:  the status of initialisation and of counting
 * Each other:  UUID TRAITS MODEL   (TRAITS is like ,total=1024,lost=15 and each is looked up by `trait`)
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, DRIVER_NOT_LOADED = 9, TIMEOUT = 10 };
enum { VERSION_MISMATCH = 25, MAX_CARDS = 64, XID_EVENT = 8, RECOVERY_FIELD = 230 };

struct memory { unsigned long long total, free, used; };
struct memory_v2 { unsigned version; unsigned long long total, reserved, free, used; };
struct field { unsigned id, scope; long long time, latency; int type, status; unsigned long long value; };
struct event { struct card *card; unsigned long long type, data; unsigned gpu_instance, compute_instance; };
struct set { struct card *card; };

/* A card keeps its handle when its index shifts. */
static struct card {
    char uuid[96], traits[256], model[96];
    long long xid;
    volatile int hang;
} cards[MAX_CARDS], *order[MAX_CARDS];
static unsigned count;

static long long trait(struct card *card, const char *name, long long otherwise) {
    char key[32];
    snprintf(key, sizeof key, ",%s=", name);
    const char *found = strstr(card->traits, key);
    return found ? atoll(found + strlen(key)) : otherwise;
}

static int load(void) {
    const char *path = getenv("STANDIN_NVML");
    FILE *file = path ? fopen(path, "r") : NULL;
    int status = DRIVER_NOT_LOADED;
    char uuid[96], traits[256], model[96];
    count = 0;
    if (!file) return status;
    if (fscanf(file, "%d", &status) == 1)
        while (count < MAX_CARDS && fscanf(file, "%95s %255s %95[^\n]", uuid, traits, model) == 3) {
            struct card *card = cards;
            while (card < cards + MAX_CARDS - 1 && *card->uuid && strcmp(card->uuid, uuid)) card++;
            strcpy(card->uuid, uuid);
            strcpy(card->traits, traits);
            strcpy(card->model, model);
            card->xid = trait(card, "xid", card->xid);
            card->hang = trait(card, "hang", 0);
            order[count++] = card;
        }
    fclose(file);
    return status;
}

/* hang=1 blocks the handle, and hang=2 the memory query, until the file says otherwise. */
static void block(struct card *card, int place) {
    while (card->hang == place) usleep(1000);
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
    *out = order[index];
    block(*out, 1);
    return trait(*out, "handle", OK);
}

int nvmlDeviceGetUUID(struct card *card, char *out, unsigned size) {
    snprintf(out, size, "%s", card->uuid);
    return OK;
}

int nvmlDeviceGetName(struct card *card, char *out, unsigned size) {
    snprintf(out, size, "%s", card->model);
    return OK;
}

int nvmlDeviceGetMemoryInfo(struct card *card, struct memory *out) {
    out->total = trait(card, "total", 1 << 30);
    return trait(card, "memory", OK);
}

int nvmlDeviceGetMemoryInfo_v2(struct card *card, struct memory_v2 *out) {
    if (out->version != (2u << 24 | sizeof *out)) return VERSION_MISMATCH;
    block(card, 2);
    out->total = trait(card, "total", 1 << 30);
    out->reserved = trait(card, "reserved", 0);
    out->used = 1 << 20;
    out->free = out->total - out->reserved - out->used;
    return trait(card, "v2", trait(card, "memory", OK));
}

int nvmlDeviceGetMigMode(struct card *card, unsigned *current, unsigned *pending) {
    *current = *pending = trait(card, "mig", 0);
    return trait(card, "mig", -1) < 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetVirtualizationMode(struct card *card, unsigned *out) {
    *out = trait(card, "vgpu", 0) ? 2 : 0;
    return OK;
}

int nvmlDeviceGetFieldValues(struct card *card, int size, struct field *out) {
    if (size != 1 || out->id != RECOVERY_FIELD) return INVALID_ARGUMENT;
    out->status = trait(card, "recovery", -1) < 0 ? NOT_SUPPORTED : OK;
    out->value = trait(card, "recovery", 0);
    return OK;
}

int nvmlEventSetCreate(struct set **out) { *out = calloc(1, sizeof **out); return OK; }

int nvmlEventSetFree(struct set *set) { free(set); return OK; }

int nvmlDeviceRegisterEvents(struct card *card, unsigned long long types, struct set *set) {
    if (trait(card, "vgpu", 0) || types != XID_EVENT) return NOT_SUPPORTED;
    set->card = card;
    return OK;
}

int nvmlEventSetWait_v2(struct set *set, struct event *out, unsigned milliseconds) {
    (void)milliseconds;
    if (!set->card || !set->card->xid) return TIMEOUT;
    *out = (struct event){set->card, XID_EVENT, set->card->xid, -1, -1};
    set->card->xid = 0;
    return OK;
}

/* Cards of one group are on that NUMA node, and NVLink joins them. */
static int group(struct card *card) { return trait(card, "group", -1); }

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
