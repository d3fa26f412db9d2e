/* The time of one nrt_execute, beside that of a system call. Inputs are zeros.
 *
 *   opentrn exec -- cc -O2 benchmarks/nrt_execute.c -lnrt -o nrt_execute
 *   opentrn exec -- ./nrt_execute MODEL.neff
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include <nrt/nrt_experimental.h>

#define RUNS 5000
#define TARGET_US 200
#define CHECK(call) ((call) == NRT_SUCCESS ? (void)0 : exit(2))

static char neff[16 << 20];
static double times[RUNS];

static double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double sorted_median(void) {
    qsort(times, RUNS, sizeof *times, ascending);
    return times[RUNS / 2];
}

int main(int argc, char **argv) {
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file) {
        fprintf(stderr, "usage: %s MODEL.neff\n", argv[0]);
        return 2;
    }
    nrt_model_t *model;
    nrt_tensor_info_array_t *list;
    nrt_tensor_set_t *sets[2];
    CHECK(nrt_init(NRT_FRAMEWORK_TYPE_NO_FW, "", ""));
    CHECK(nrt_load(neff, fread(neff, 1, sizeof neff, file), 0, -1, &model));
    CHECK(nrt_get_model_tensor_info(model, &list));
    CHECK(nrt_allocate_tensor_set(&sets[0]));
    CHECK(nrt_allocate_tensor_set(&sets[1]));
    for (nrt_tensor_info_t *info = list->tensor_array; info < list->tensor_array + list->tensor_count; info++) {
        nrt_tensor_t *tensor;
        CHECK(nrt_tensor_allocate(NRT_TENSOR_PLACEMENT_DEVICE, 0, info->size, NULL, &tensor));
        CHECK(nrt_add_tensor_to_tensor_set(sets[info->usage], info->name, tensor));
    }

    for (int run = 0; run < RUNS; run++) {
        double start = now_us();
        CHECK(nrt_execute(model, sets[0], sets[1]));
        times[run] = now_us() - start;
    }
    double first = times[0], median = sorted_median(), slow = times[RUNS * 99 / 100];
    for (int run = 0; run < RUNS; run++) {
        double start = now_us();
        getppid();
        times[run] = now_us() - start;
    }
    printf("median %.1f us (%.0f system calls), 99th percentile %.1f us, first %.0f us\n", median,
           median / sorted_median(), slow, first);
    nrt_close();
    return median > TARGET_US;
}
