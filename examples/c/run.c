// Runs a model whose one input is an image, on a grey one: run MODEL CHANNELS SIDE

#include <anekit.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments) {
    if (count != 4) return fputs("usage: run MODEL CHANNELS SIDE\n", stderr), 2;
    size_t channels = strtoul(arguments[2], NULL, 10), side = strtoul(arguments[3], NULL, 10);
    size_t shape[] = {1, channels, side, side}, elements = channels * side * side;
    float *pixels = calloc(elements, sizeof *pixels);
    for (size_t index = 0; pixels && index < elements; index++) pixels[index] = 0.5f;
    AnekitTensor image = {.dtype = "fp32", .shape = shape, .rank = 4, .data = pixels, .size = elements * sizeof *pixels};
    AnekitModel *model = NULL;
    AnekitResult *outputs = NULL;

    AnekitError *error = anekit_load(arguments[1], NULL, &model);
    if (!error) error = anekit_run(model, &image, 1, &outputs);
    if (error) fprintf(stderr, "%s; %s\n", anekit_error_cause(error), anekit_error_remedy(error));
    else puts(anekit_result_json(outputs));
    const AnekitTensor *output;
    for (size_t index = 0; (output = anekit_result_tensor(outputs, index)); index++) {
        printf("%s: %zu bytes of %s\n", output->name, output->size, output->dtype);
    }

    int status = error != NULL;
    anekit_error_free(error);
    anekit_result_free(outputs);
    anekit_model_free(model);
    free(pixels);
    return status;
}
