// Included before QuickJS, so that the module needs nothing of WASI, and has one allocator.
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <time.h>

#define printf(...) 0
#define fprintf(...) 0
#define fflush(stream) 0
#define clock_gettime(clock, time) (*(time) = (struct timespec){0}, 0)
#define gettimeofday(time, zone) granted_time(time)
#define malloc(size) heap_realloc(NULL, NULL, size)
#define realloc(data, size) heap_realloc(NULL, data, size)
#define free(data) heap_free(NULL, data)

void *heap_realloc(void *, void *data, size_t size);
void heap_free(void *, void *data);
int granted_time(struct timeval *time);  // shim.c
