// Streams a language model's answer: generate MODEL QUESTION

#include <anekit.h>
#include <stdio.h>

static bool print(const char *text, void *stream) {
    return fputs(text, stream) >= 0 && fflush(stream) == 0;
}

int main(int count, char **arguments) {
    if (count != 3) return fputs("usage: generate MODEL QUESTION\n", stderr), 2;
    AnekitModel *model = NULL;
    AnekitOptions *options = NULL;
    AnekitResult *answer = NULL;
    AnekitMessage question = {"user", arguments[2]};

    AnekitError *error = anekit_load(arguments[1], NULL, &model);
    if (!error) error = anekit_options_new(&options);
    if (!error) error = anekit_options_set(options, "temperature", "0");
    if (!error) error = anekit_generate(model, &question, 1, options, print, stdout, &answer);
    if (error) fprintf(stderr, "%s; %s\n", anekit_error_cause(error), anekit_error_remedy(error));
    putchar('\n');

    int status = error != NULL;
    anekit_error_free(error);
    anekit_result_free(answer);
    anekit_options_free(options);
    anekit_model_free(model);
    return status;
}
