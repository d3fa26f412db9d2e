/* counts[r] = numpy.histogram(values[r], edges), with the rows shared among the cores.
 *
 *   inputs:  values float32[rows, n], edges float32[bins + 1] in ascending order
 *   outputs: counts int32[rows, bins] */
#include <opentrn.h>
#include <stdlib.h>

OPENTRN_OPERATOR(histogram) {
    OPENTRN_REQUIRE(call->input_count == 2 && call->output_count == 1);
    const opentrn_tensor *values = &call->inputs[0], *edges = &call->inputs[1], *counts = &call->outputs[0];
    uint32_t rows = counts->shape[0], bins = counts->shape[1], n = values->shape[1];
    OPENTRN_REQUIRE(values->dtype == OPENTRN_FLOAT32 && edges->dtype == OPENTRN_FLOAT32);
    OPENTRN_REQUIRE(counts->dtype == OPENTRN_INT32 && counts->rank == 2);
    OPENTRN_REQUIRE(values->elements == rows * n && edges->elements == bins + 1);

    /* Each core has a heap of its own, which starts empty in every call. */
    float *edge = malloc((bins + 1) * sizeof(float));
    OPENTRN_REQUIRE(edge != NULL);
    for (uint32_t bin = 0; bin <= bins; bin++) edge[bin] = OPENTRN_AT(float, edges, bin);

    opentrn_range mine = opentrn_share(rows);
    for (uint32_t row = mine.begin; row < mine.end; row++) {
        for (uint32_t bin = 0; bin < bins; bin++) OPENTRN_AT(int32_t, counts, row * bins + bin) = 0;
        for (uint32_t i = 0; i < n; i++) {
            float value = OPENTRN_AT(float, values, row * n + i);
            if (!(value >= edge[0] && value <= edge[bins])) continue;
            /* The last bin holds its upper edge too. */
            uint32_t low = 0, high = bins;
            while (high - low > 1) {
                uint32_t middle = (low + high) / 2;
                if (value >= edge[middle]) low = middle;
                else high = middle;
            }
            OPENTRN_AT(int32_t, counts, row * bins + low) += 1;
        }
    }
}
