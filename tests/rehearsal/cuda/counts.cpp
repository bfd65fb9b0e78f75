// What counts.py reads: the counters, the broken rules, and the waits as they happen.
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "stand_in.h"

std::recursive_mutex state_mutex;
long long counts[COUNTERS];

namespace {

char violations[1 << 14];  // one to a line; later ones are only printed
thread_local void (*on_wait)(const char*);

}  // namespace

// The callback takes Python's lock, so the caller must not hold ours.
void note_wait(const char* what) {
    __atomic_add_fetch(&counts[WAITS], 1, __ATOMIC_RELAXED);
    if (on_wait) on_wait(what);
}

cudaError_t violation(cudaError_t error, const char* format, ...) {
    LOCKED;
    char text[256];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    fprintf(stderr, "stand-in CUDA: %s\n", text);
    size_t used = strlen(violations);
    snprintf(violations + used, sizeof violations - used, "%s\n", text);
    return error ? fail(error) : cudaSuccess;
}

API const long long* stand_in_counts() { return counts; }

API const char* stand_in_violations() { return violations; }

API void stand_in_forget_violations() { violations[0] = 0; }

API void stand_in_on_wait(void (*callback)(const char*)) { on_wait = callback; }
