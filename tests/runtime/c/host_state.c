/* The host's floating-point mode, a fork, and a close while other threads are at work. */
#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <nrt/nrt_async.h>

#include "common.h"

/* Inexact, subnormal, overflowing and invalid sums. */
static const float a[COUNT] = {1.0f, 0x1p-140f, 0x1p127f, __builtin_inff()};
static const float b[COUNT] = {0x1p-30f, 0x1p-141f, 0x1p127f, -__builtin_inff()};

static void float_mode(void) {
    float usual[COUNT], direct[COUNT], queued[COUNT];
    adder_t adder = open_adder(0, a, b);
    OK(nrt_execute(adder.model, adder.inputs, adder.outputs));
    close_adder(adder, usual);
    EXPECT(usual[0] == 1.0f && usual[1] == 0x1.8p-140f);

    fenv_t saved, before = {0}, after = {0};
    fegetenv(&saved);
    feclearexcept(FE_ALL_EXCEPT);
    fesetround(FE_UPWARD);
    feenableexcept(FE_INVALID | FE_OVERFLOW);
#ifdef __x86_64__
    _mm_setcsr(_mm_getcsr() | 0x8040); /* flush subnormals, in and out */
#endif
    fegetenv(&before);
    adder = open_adder(0, a, b);
    OK(nrt_execute(adder.model, adder.inputs, adder.outputs));
    close_adder(adder, direct);
    adder = open_adder(0, a, b);
    OK(nrta_execute_schedule(adder.model, adder.inputs, adder.outputs, 0, NULL, NULL));
    OK(nrt_tensor_check_output_completion(adder.tensors[2], -1, 1));
    close_adder(adder, queued);
    fegetenv(&after);
    fesetenv(&saved);
    EXPECT(memcmp(&before, &after, sizeof before) == 0);
    EXPECT(memcmp(direct, usual, sizeof usual) == 0 && memcmp(queued, usual, sizeof usual) == 0);
}

static void *execute_until_closed(void *argument) {
    adder_t *adder = argument;
    NRT_STATUS status;
    do
        status = nrt_execute(adder->model, adder->inputs, adder->outputs);
    while (status == NRT_SUCCESS);
    EXPECT(status == NRT_CLOSED || status == NRT_INVALID_HANDLE);
    return NULL;
}

static void fork_and_close_among_threads(void) {
    adder_t adder = open_adder(0, a, b);
    pthread_t threads[3];
    for (int n = 0; n < 3; n++)
        EXPECT(pthread_create(&threads[n], NULL, execute_until_closed, &adder) == 0);
    for (int n = 0; n < 10; n++) {
        pid_t child = fork();
        if (child == 0) {
            EXPECT(nrt_execute(adder.model, adder.inputs, adder.outputs) == NRT_FAILURE);
            EXPECT(nrt_init(NRT_FRAMEWORK_TYPE_NO_FW, "", "") == NRT_FAILURE);
            EXPECT(strcmp(nrt_get_status_as_str(NRT_FAILURE), "NRT_FAILURE") == 0);
            nrt_tensor_free(&adder.tensors[0]);
            nrt_close();
            _exit(0);
        }
        int status;
        EXPECT(waitpid(child, &status, 0) == child && status == 0);
    }
    OK(nrt_execute(adder.model, adder.inputs, adder.outputs));
    nrt_close();
    for (int n = 0; n < 3; n++)
        pthread_join(threads[n], NULL);
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    start(argv[1]);
    float_mode();
    fork_and_close_among_threads();
    return 0;
}
