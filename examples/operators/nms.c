/* Greedy non-maximum suppression, with the classes shared among the cores.
 *
 *   inputs:  boxes float32[n, 4] as (x1, y1, x2, y2), scores float32[classes, n], threshold float32[]
 *   outputs: kept int32[classes, most], the indices of the boxes from the best down and then -1;
 *            counts int32[classes] */
#include <opentrn.h>
#include <stdlib.h>

typedef struct {
    float x1, y1, x2, y2;
} box;

typedef struct {
    float score;
    int32_t index;
} candidate;

static float smaller(float a, float b) { return a < b ? a : b; }
static float larger(float a, float b) { return a > b ? a : b; }
static float area(box b) { return larger(b.x2 - b.x1, 0) * larger(b.y2 - b.y1, 0); }

static float intersection_over_union(box a, box b) {
    float both = area((box){larger(a.x1, b.x1), larger(a.y1, b.y1), smaller(a.x2, b.x2), smaller(a.y2, b.y2)});
    return both > 0 ? both / (area(a) + area(b) - both) : 0;
}

static int best_first(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    return a->score > b->score ? -1 : a->score < b->score ? 1 : a->index - b->index;
}

OPENTRN_OPERATOR(nms) {
    OPENTRN_REQUIRE(call->input_count == 3 && call->output_count == 2);
    const opentrn_tensor *boxes = &call->inputs[0], *scores = &call->inputs[1];
    const opentrn_tensor *kept = &call->outputs[0], *counts = &call->outputs[1];
    uint32_t classes = scores->shape[0], n = scores->shape[1], most = kept->shape[1];
    for (int i = 0; i < 3; i++) OPENTRN_REQUIRE(call->inputs[i].dtype == OPENTRN_FLOAT32);
    OPENTRN_REQUIRE(kept->dtype == OPENTRN_INT32 && counts->dtype == OPENTRN_INT32);
    OPENTRN_REQUIRE(boxes->elements == 4 * n && kept->shape[0] == classes && counts->elements == classes);
    float threshold = OPENTRN_AT(float, &call->inputs[2], 0);

    candidate *order = malloc((n + 1) * sizeof(candidate));
    box *chosen = malloc((most + 1) * sizeof(box));
    OPENTRN_REQUIRE(order != NULL && chosen != NULL);

    opentrn_range mine = opentrn_share(classes);
    for (uint32_t c = mine.begin; c < mine.end; c++) {
        for (uint32_t i = 0; i < n; i++) order[i] = (candidate){OPENTRN_AT(float, scores, c * n + i), i};
        qsort(order, n, sizeof(candidate), best_first);
        uint32_t count = 0;
        for (uint32_t i = 0; i < n && count < most; i++) {
            box next = OPENTRN_AT(box, boxes, 4 * order[i].index);
            uint32_t clear = 0;
            while (clear < count && intersection_over_union(chosen[clear], next) <= threshold) clear++;
            if (clear < count) continue;
            OPENTRN_AT(int32_t, kept, c * most + count) = order[i].index;
            chosen[count++] = next;
        }
        OPENTRN_AT(int32_t, counts, c) = count;
        for (; count < most; count++) OPENTRN_AT(int32_t, kept, c * most + count) = -1;
    }
}
