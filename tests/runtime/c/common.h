/* For programs that take one argument: a NEFF for sum = a + b on COUNT floats. */
#include <stdio.h>
#include <stdlib.h>

#include <nrt/nrt.h>

#define COUNT 16
#define EXPECT(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))
#define OK(call) EXPECT((call) == NRT_SUCCESS)

static char neff[1 << 20];
static size_t neff_size;

static void start(const char *path) {
    FILE *file = fopen(path, "rb");
    EXPECT(file);
    neff_size = fread(neff, 1, sizeof neff, file);
    fclose(file);
    OK(nrt_init(NRT_FRAMEWORK_TYPE_NO_FW, NULL, NULL));
}

typedef struct {
    nrt_model_t *model;
    nrt_tensor_set_t *inputs, *outputs;
    nrt_tensor_t *tensors[3];
} adder_t;

static adder_t open_adder(int core, const float *a, const float *b) {
    const char *names[] = {"a", "b", "sum"};
    adder_t adder;
    OK(nrt_load(neff, neff_size, core, -1, &adder.model));
    OK(nrt_allocate_tensor_set(&adder.inputs));
    OK(nrt_allocate_tensor_set(&adder.outputs));
    for (int n = 0; n < 3; n++) {
        OK(nrt_tensor_allocate(NRT_TENSOR_PLACEMENT_DEVICE, core, COUNT * sizeof(float), NULL, &adder.tensors[n]));
        OK(nrt_add_tensor_to_tensor_set(n < 2 ? adder.inputs : adder.outputs, names[n], adder.tensors[n]));
        if (n < 2)
            OK(nrt_tensor_write(adder.tensors[n], n ? b : a, 0, COUNT * sizeof(float)));
    }
    return adder;
}

static void close_adder(adder_t adder, float *sum) {
    OK(nrt_tensor_read(adder.tensors[2], sum, 0, COUNT * sizeof(float)));
    for (int n = 0; n < 3; n++)
        nrt_tensor_free(&adder.tensors[n]);
    nrt_destroy_tensor_set(&adder.inputs);
    nrt_destroy_tensor_set(&adder.outputs);
    OK(nrt_unload(adder.model));
}
