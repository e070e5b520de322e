// Writes down a recording: transcribe MODEL AUDIO

#include <anekit.h>
#include <stdio.h>

int main(int count, char **arguments) {
    if (count != 3) return fputs("usage: transcribe MODEL AUDIO\n", stderr), 2;
    AnekitModel *model = NULL;
    AnekitResult *transcript = NULL;

    AnekitError *error = anekit_load(arguments[1], NULL, &model);
    if (!error) error = anekit_transcribe(model, arguments[2], NULL, NULL, NULL, &transcript);
    if (error) fprintf(stderr, "%s; %s\n", anekit_error_cause(error), anekit_error_remedy(error));
    else puts(anekit_result_text(transcript));

    int status = error != NULL;
    anekit_error_free(error);
    anekit_result_free(transcript);
    anekit_model_free(model);
    return status;
}
