/* Runs a NEFF through libnrt, with every float32 input set to 0, 1, 2, ..., and prints the start of each output.
 *
 *   opentrn asm examples/vector_add.tasm --output add.neff
 *   opentrn exec -- cc examples/run_neff.c -lnrt -o run_neff
 *   opentrn exec -- ./run_neff add.neff
 */
#include <stdio.h>
#include <stdlib.h>

#include <nrt/nrt.h>
#include <nrt/nrt_experimental.h>

#define CHECK(call) check(call, #call)

static void check(NRT_STATUS status, const char *call) {
    if (status != NRT_SUCCESS) {
        fprintf(stderr, "%s: %s\n", call, nrt_get_status_as_str(status));
        exit(1);
    }
}

static void *allocate(size_t size) {
    void *memory = calloc(size + 1, 1);
    check(memory ? NRT_SUCCESS : NRT_RESOURCE, "calloc");
    return memory;
}

static nrt_model_t *load(const char *path) {
    FILE *file = fopen(path, "rb");
    long size = file && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
    if (size < 0) {
        perror(path);
        exit(1);
    }
    rewind(file);
    void *bytes = allocate(size);
    size = fread(bytes, 1, size, file);
    fclose(file);

    nrt_model_t *model;
    CHECK(nrt_load(bytes, size, 0, -1, &model));
    free(bytes);
    return model;
}

static void fill(nrt_tensor_t *tensor, const nrt_tensor_info_t *info) {
    float *values = allocate(info->size);
    for (size_t n = 0; info->dtype == NRT_DTYPE_FLOAT32 && n < info->size / sizeof(float); n++)
        values[n] = n;
    CHECK(nrt_tensor_write(tensor, values, 0, info->size));
    free(values);
}

static void show(const nrt_tensor_t *tensor, const nrt_tensor_info_t *info) {
    printf("%s", info->name);
    for (uint32_t n = 0; n < info->ndim; n++)
        printf("[%u]", info->shape[n]);
    for (size_t n = 0; info->dtype == NRT_DTYPE_FLOAT32 && n < 4 && n < info->size / sizeof(float); n++) {
        float value;
        CHECK(nrt_tensor_read(tensor, &value, n * sizeof value, sizeof value));
        printf(" %g", value);
    }
    printf("\n");
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s MODEL.neff\n", argv[0]);
        return 2;
    }
    CHECK(nrt_init(NRT_FRAMEWORK_TYPE_NO_FW, "", ""));
    nrt_model_t *model = load(argv[1]);
    nrt_tensor_info_array_t *list;
    CHECK(nrt_get_model_tensor_info(model, &list));

    nrt_tensor_set_t *inputs, *outputs;
    CHECK(nrt_allocate_tensor_set(&inputs));
    CHECK(nrt_allocate_tensor_set(&outputs));
    nrt_tensor_t **tensors = allocate(list->tensor_count * sizeof *tensors);
    for (uint64_t n = 0; n < list->tensor_count; n++) {
        const nrt_tensor_info_t *info = &list->tensor_array[n];
        bool is_input = info->usage == NRT_TENSOR_USAGE_INPUT;
        CHECK(nrt_tensor_allocate(NRT_TENSOR_PLACEMENT_DEVICE, 0, info->size, info->name, &tensors[n]));
        CHECK(nrt_add_tensor_to_tensor_set(is_input ? inputs : outputs, info->name, tensors[n]));
        if (is_input)
            fill(tensors[n], info);
    }

    CHECK(nrt_execute(model, inputs, outputs));

    for (uint64_t n = 0; n < list->tensor_count; n++) {
        if (list->tensor_array[n].usage == NRT_TENSOR_USAGE_OUTPUT)
            show(tensors[n], &list->tensor_array[n]);
        nrt_tensor_free(&tensors[n]);
    }
    free(tensors);
    nrt_destroy_tensor_set(&inputs);
    nrt_destroy_tensor_set(&outputs);
    CHECK(nrt_free_model_tensor_info(list));
    CHECK(nrt_unload(model));
    nrt_close();
    return 0;
}
