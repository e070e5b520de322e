// Calls every function of anekit.h, rightly and wrongly. tools/c/check lays out the tiny models that it names.

#include <anekit.h>
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OK(call) expect(call, ANEKIT_ERROR_KIND_NONE, "", __LINE__)
#define REFUSED(call, word) expect(call, ANEKIT_ERROR_KIND_INVALID_INPUT, word, __LINE__)

static void expect(AnekitError *error, AnekitErrorKind kind, const char *word, int line) {
    const char *cause = anekit_error_cause(error), *remedy = anekit_error_remedy(error);
    if (anekit_error_kind(error) != kind || !(strstr(cause, word) || strstr(remedy, word))) {
        fprintf(stderr, "line %d: \"%s\"; \"%s\"\n", line, cause, remedy);
        exit(1);
    }
    anekit_error_free(error);
}

static AnekitOptions *option(const char *key, const char *value) {
    AnekitOptions *options;
    OK(anekit_options_new(&options));
    OK(anekit_options_set(options, key, value));
    return options;
}

static AnekitModel *load(const char *path, const char *device) {
    AnekitOptions *options = option("device", device);
    AnekitModel *model;
    OK(anekit_load(path, options, &model));
    anekit_options_free(options);
    return model;
}

static void says(AnekitResult *result, const char *text, const char *in_json) {
    if ((text && strcmp(anekit_result_text(result), text)) || !strstr(anekit_result_json(result), in_json)) {
        fprintf(stderr, "expected %s, got \"%s\" and %s\n", in_json, anekit_result_text(result), anekit_result_json(result));
        exit(1);
    }
    anekit_result_free(result);
}

static const size_t SHAPE[] = {1, 4};
static const float X[] = {1, -2, 0.5f, 3};
static const AnekitTensor INPUT = {"x", "fp32", SHAPE, 2, X, sizeof X};

static void is_x_times(AnekitResult *result, float factor) {
    const AnekitTensor *y = anekit_result_tensor(result, 0);
    assert(!strcmp(y->name, "y") && !strcmp(y->dtype, "fp32") && y->rank == 2 && y->shape[1] == 4 && y->size == sizeof X);
    for (int index = 0; index < 4; index++) assert(((const float *)y->data)[index] == factor * X[index]);
    assert(!anekit_result_tensor(result, 1));
    anekit_result_free(result);
}

static void *run_often(void *model) {
    for (int round = 0; round < 10; round++) {
        AnekitResult *result;
        OK(anekit_run(model, &INPUT, 1, &result));
        is_x_times(result, 2);
    }
    return NULL;
}

static void graphs(void) {
    FILE *file = fopen("double.mil", "w");
    fputs("program(1.3) { func main<ios18>(tensor<fp32, [1, 4]> x) { tensor<fp32, [1, 4]> y = add(x = x, y = x); } -> (y); }", file);
    fclose(file);
    AnekitModel *model = load("double.mil", "sim:m4");
    AnekitResult *result;
    OK(anekit_describe(model, &result));
    says(result, "sim:m4", "\"inputs\":[{\"name\":\"x\",\"dtype\":\"fp32\",\"shape\":[1,4]}]");
    pthread_t threads[4];
    for (int index = 0; index < 4; index++) pthread_create(&threads[index], NULL, run_often, model);
    for (int index = 0; index < 4; index++) pthread_join(threads[index], NULL);

    const size_t huge[] = {SIZE_MAX, 4};
    const struct { AnekitTensor tensor; const char *word; } wrong[] = {
        {{"x", "fp32", SHAPE, 2, X, 17}, "17 bytes"},   {{"x", "fp32", huge, 2, X, 16}, "16 bytes"},
        {{"x", "fp32", SHAPE, 2, NULL, 16}, "`data`"},  {{"x", "fp32", NULL, 2, X, 16}, "`shape`"},
        {{"x", NULL, SHAPE, 2, X, 16}, "`dtype`"},      {{"x", "float", SHAPE, 2, X, 16}, "float"},
        {{"z", "fp32", SHAPE, 2, X, 16}, "`z`"},        {{"\xff", "fp32", SHAPE, 2, X, 16}, "UTF-8"},
        {{"x", "fp32", SHAPE, 1, X, 4}, "`x`"},
    };
    for (size_t index = 0; index < sizeof wrong / sizeof *wrong; index++) {
        REFUSED(anekit_run(model, &wrong[index].tensor, 1, &result), wrong[index].word);
        assert(!result);
    }
    REFUSED(anekit_run(model, &INPUT, (size_t)-1, &result), "`inputs`");
    REFUSED(anekit_run(model, NULL, 1, &result), "`inputs`");
    REFUSED(anekit_run(NULL, &INPUT, 1, &result), "`model`");
    REFUSED(anekit_run(model, &INPUT, 1, NULL), "`out`");
    REFUSED(anekit_embed(model, NULL, 0, NULL, &result), "anekit_run");

    AnekitRequest *first, *second;
    AnekitBuffer *x, *between, *y;
    AnekitTicket *tickets[2];
    OK(anekit_request_new(model, NULL, 0, &first));
    OK(anekit_request_buffer(first, "x", &x));
    OK(anekit_request_buffer(first, "y", &between));
    REFUSED(anekit_request_new(model, &(AnekitBinding){"x", NULL}, 1, &second), "`buffer`");
    OK(anekit_request_new(model, &(AnekitBinding){"x", between}, 1, &second));
    OK(anekit_request_buffer(second, "y", &y));
    // Handles may be freed in any order.
    anekit_model_free(model);
    anekit_buffer_free(between);
    REFUSED(anekit_buffer_write(x, NULL), "`tensor`");
    OK(anekit_buffer_write(x, &INPUT));
    OK(anekit_request_submit(first, &tickets[0]));
    OK(anekit_request_submit(second, &tickets[1]));
    anekit_request_free(first);
    OK(anekit_ticket_wait(tickets[0]));
    OK(anekit_ticket_wait(tickets[1]));
    REFUSED(anekit_ticket_wait(NULL), "`ticket`");
    OK(anekit_buffer_read(y, &result));
    is_x_times(result, 4);
    anekit_request_free(second);
    anekit_buffer_free(x);
    anekit_buffer_free(y);

    AnekitOptions *chip = option("chip", "m1");
    OK(anekit_check("double.mil", &INPUT, 1, chip, &result));
    assert(!strncmp(anekit_result_text(result), "runs", 4));
    says(result, NULL, "\"chip\":\"m1\"");
    REFUSED(anekit_load("double.mil", chip, &model), "`chip`");
    assert(!model);
    anekit_options_free(chip);
}

typedef struct { char text[64]; int left; AnekitModel *model; } Heard;

static bool hear(const char *text, void *context) {
    Heard *heard = context;
    AnekitResult *result;
    strncat(heard->text, text, sizeof heard->text - strlen(heard->text) - 1);
    REFUSED(anekit_describe(heard->model, &result), "callback");
    return --heard->left > 0;
}

// The model follows the word wN with the next, and ends before w7.
static void generating(void) {
    AnekitModel *model = load("counting", "sim");
    AnekitOptions *options = option("temperature", "0");
    AnekitResult *result;
    Heard all = {"", 99, model}, one = {"", 1, model};
    OK(anekit_generate(model, &(AnekitMessage){"user", "w9"}, 1, options, hear, &all, &result));
    assert(strstr(all.text, "w4 w5 w6"));
    says(result, all.text, "\"finish\":\"stop\"");
    OK(anekit_generate(model, &(AnekitMessage){NULL, "w10"}, 1, options, hear, &one, &result));
    assert(strstr(one.text, "w11") && !strstr(one.text, "w12"));
    says(result, one.text, "\"finish\":\"cancelled\"");

    REFUSED(anekit_generate(model, &(AnekitMessage){"user", NULL}, 1, NULL, NULL, NULL, &result), "`content`");
    OK(anekit_options_set(options, "max_tokens", "-1"));
    REFUSED(anekit_generate(model, &(AnekitMessage){"user", "w9"}, 1, options, NULL, NULL, &result), "`max_tokens`");
    anekit_options_free(options);
    anekit_model_free(model);
}

static void encoding(void) {
    const char *texts[] = {"the sea", "a cat", "the sea"};
    AnekitModel *model = load("encoders/dense", "cpu");
    AnekitResult *result;
    OK(anekit_embed(model, texts, 3, NULL, &result));
    const AnekitTensor *rows = anekit_result_tensor(result, 0);
    const char *data = rows->data;
    size_t row = rows->size / 3;
    assert(rows->shape[0] == 3 && memcmp(data, data + row, row) && !memcmp(data, data + 2 * row, row));
    says(result, "", "\"truncated\":0");
    anekit_model_free(model);

    model = load("networks/distilbert", "cpu");
    OK(anekit_classify(model, texts, 2, &result));
    assert(*anekit_result_text(result));
    says(result, NULL, "}],[{\"label\":");
    anekit_model_free(model);

    static uint8_t picture[1 << 18];
    FILE *file = fopen("picture.png", "rb");
    size_t size = fread(picture, 1, sizeof picture, file);
    fclose(file);
    model = load("networks/vit", "cpu");
    OK(anekit_classify_image(model, picture, size, &result));
    says(result, NULL, "\"tin can\"");
    REFUSED(anekit_classify_image(model, picture, 20, &result), "the image");
    REFUSED(anekit_embed_image(model, picture, size, &result), "anekit_classify_image");
    anekit_model_free(model);
}

static void transcribing(void) {
    static float silence[16000];
    AnekitModel *model = load("networks/whisper", "cpu");
    AnekitOptions *options = option("language", "en");
    AnekitResult *result;
    Heard heard = {"", 1, model};
    OK(anekit_transcribe(model, "tone.wav", options, hear, &heard, &result));
    assert(heard.left == 0);
    says(result, NULL, "\"segments\":[");
    OK(anekit_transcribe_samples(model, silence, 16000, 8000, NULL, NULL, NULL, &result));
    says(result, "", "\"audio_s\":2.0");
    REFUSED(anekit_transcribe(model, "absent.wav", NULL, NULL, NULL, &result), "absent.wav");
    REFUSED(anekit_transcribe(model, NULL, NULL, NULL, NULL, &result), "`path`");
    anekit_options_free(options);
    anekit_model_free(model);
}

static void count(const char *notice, void *total) {
    *(int *)total += *notice != 0;
}

static void notices(void) {
    int total = 0;
    AnekitOptions *options = option("device", "cpu");
    AnekitModel *model;
    AnekitResult *result;
    OK(anekit_options_set(options, "device", "sim"));
    OK(anekit_options_on_notice(options, count, &total));
    OK(anekit_load("double.mil", options, &model));
    OK(anekit_run(model, &INPUT, 1, &result));
    anekit_result_free(result);
    const float beyond_fp16[] = {1e9f, 0, 0, 0};
    OK(anekit_run(model, &(AnekitTensor){NULL, "fp32", SHAPE, 2, beyond_fp16, 16}, 1, &result));
    assert(total > 0);
    anekit_result_free(result);
    anekit_options_free(options);
    anekit_model_free(model);
}

int main(void) {
    assert(anekit_abi_version() == ANEKIT_ABI_VERSION && strchr(anekit_version(), '.'));
    graphs();
    generating();
    encoding();
    transcribing();
    notices();
    anekit_model_free(NULL);
    anekit_result_free(NULL);
    return 0;
}
