/* Stands in for HAMi-core's library, and reads its variables in the same way.
 *
 * Only the last character of a limit is a unit. The first process writes the limit to the cache file, and later
 * ones take it from there. The real one does this at the first call to CUDA, and this one as it is loaded.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static unsigned long long limit(const char *name) {
    const char *text = getenv(name);
    if (!text || !*text) return 0;
    char unit = text[strlen(text) - 1] | 32;
    return strtoull(text, NULL, 0) << (unit == 'g' ? 30 : unit == 'm' ? 20 : unit == 'k' ? 10 : 0);
}

__attribute__((constructor)) static void start(void) {
    const char *path = getenv("CUDA_DEVICE_MEMORY_SHARED_CACHE");
    unsigned long long limits[] = {limit("CUDA_DEVICE_MEMORY_LIMIT_0"), limit("CUDA_DEVICE_SM_LIMIT")};
    int cache = open(path ? path : "/tmp/cudevshr.cache", O_RDWR | O_CREAT, 0666);
    if (cache < 0 || access("/tmp/vgpulock", W_OK)) exit(1);
    if (!read(cache, limits, sizeof limits) && write(cache, limits, sizeof limits) < 0) exit(1);
    printf("LIMITS=%llu,%llu\n", limits[0], limits[1]);
}
