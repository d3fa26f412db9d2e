/* Eight threads load, execute and unload 1,000 times each. Prints the heap and the resident size, early and late. */
#include <malloc.h>
#include <pthread.h>
#include <unistd.h>

#include "common.h"

enum { THREADS = 8, CYCLES = 1000, EARLY = 100 };

static pthread_barrier_t everyone;

static void measure(void) {
    if (pthread_barrier_wait(&everyone) == PTHREAD_BARRIER_SERIAL_THREAD) {
        long pages;
        FILE *file = fopen("/proc/self/statm", "r");
        EXPECT(file && fscanf(file, "%*d %ld", &pages) == 1);
        fclose(file);
        fprintf(stderr, "%zu %ld\n", mallinfo2().uordblks, pages * sysconf(_SC_PAGESIZE));
    }
    pthread_barrier_wait(&everyone);
}

static void *work(void *argument) {
    int thread = (int)(size_t)argument;
    for (int cycle = 1; cycle <= CYCLES; cycle++) {
        float a[COUNT], b[COUNT], sum[COUNT];
        for (int n = 0; n < COUNT; n++)
            a[n] = thread * CYCLES + cycle, b[n] = n * 0.25f;
        adder_t adder = open_adder(thread % 3, a, b);
        OK(nrt_execute(adder.model, adder.inputs, adder.outputs));
        close_adder(adder, sum);
        for (int n = 0; n < COUNT; n++)
            EXPECT(sum[n] == a[n] + b[n]);
        if (cycle == EARLY || cycle == CYCLES)
            measure();
    }
    return NULL;
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    start(argv[1]);
    pthread_t threads[THREADS];
    pthread_barrier_init(&everyone, NULL, THREADS);
    for (size_t n = 0; n < THREADS; n++)
        EXPECT(pthread_create(&threads[n], NULL, work, (void *)n) == 0);
    for (int n = 0; n < THREADS; n++)
        pthread_join(threads[n], NULL);
    nrt_vnc_memory_stats_t stats;
    OK(nrt_get_vnc_memory_stats(0, &stats, sizeof stats, NULL));
    EXPECT(stats.bytes_used == 0);
    nrt_close();
    return 0;
}
