/* anekit: neural networks on the Apple Neural Engine, or on a simulator of it. Generated from crates/capi.
 *
 * Errors     A function that can fail returns an error, or NULL on success. After a failure the handle that it
 *            would have given is NULL.
 * Ownership  Whatever you pass in is only borrowed for the call. Each handle that you get is yours, to be given
 *            once to its `_free`, in any order; that takes NULL too. A pointer into a handle lasts until it is freed.
 * Text       is UTF-8 and ends in a zero. Paths may be any bytes. `options` may be NULL, and so may an empty array.
 * Threads    Any thread may use any handle, but none may use one while another frees it or sets its options.
 *            Calls on one model take turns. A callback must not call anekit, throw or jump out.
 */

#ifndef ANEKIT_H
#define ANEKIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// It rises whenever a program that was built against an earlier header would break.
#define ANEKIT_ABI_VERSION 1

// What sort of thing went wrong. Later versions may add to these.
typedef enum AnekitErrorKind {
  // There is no error.
  ANEKIT_ERROR_KIND_NONE,
  // An argument, a file or an option is missing or malformed.
  ANEKIT_ERROR_KIND_INVALID_INPUT,
  // The input uses something that anekit does not implement.
  ANEKIT_ERROR_KIND_UNSUPPORTED,
  // The chip is known to reject the program.
  ANEKIT_ERROR_KIND_REFUSED,
  // A value outgrew the chip's number range.
  ANEKIT_ERROR_KIND_OVERFLOW,
  // The outputs are further from fp32's than the tolerance allows.
  ANEKIT_ERROR_KIND_INEXACT,
  // The Neural Engine or Apple's runtime failed.
  ANEKIT_ERROR_KIND_DEVICE,
  // A call to the Neural Engine did not return in time.
  ANEKIT_ERROR_KIND_TIMEOUT,
  // A download failed.
  ANEKIT_ERROR_KIND_NETWORK,
  // The operating system failed a request.
  ANEKIT_ERROR_KIND_SYSTEM,
  // A bug in anekit.
  ANEKIT_ERROR_KIND_INTERNAL,
} AnekitErrorKind;

// Memory on the device, for one port. Reads and writes wait until no run is using it.
typedef struct AnekitBuffer AnekitBuffer;

// A failure, with its cause and what to do about it.
typedef struct AnekitError AnekitError;

// A loaded model. Its kind decides which functions take it.
typedef struct AnekitModel AnekitModel;

// Named settings. Each function lists those that it takes, and refuses any other.
typedef struct AnekitOptions AnekitOptions;

// A graph bound to device buffers. It can run any number of times.
typedef struct AnekitRequest AnekitRequest;

// A text, details in JSON, and tensors. Each function says which it fills; the others are empty.
typedef struct AnekitResult AnekitResult;

// A queued run.
typedef struct AnekitTicket AnekitTicket;

// Describes a dense, row-major array. It owns nothing.
typedef struct AnekitTensor {
  // May be NULL for a model's only input.
  const char *name;
  // "fp32", "fp16", "int32", "int64", "uint8", "bool" and so on.
  const char *dtype;
  const size_t *shape;
  size_t rank;
  const void *data;
  // In bytes. It must agree with the type and the shape.
  size_t size;
} AnekitTensor;

// A port, and the buffer that it is to use.
typedef struct AnekitBinding {
  const char *port;
  const struct AnekitBuffer *buffer;
} AnekitBinding;

// One turn of a conversation.
typedef struct AnekitMessage {
  // "system", "user" or "assistant". NULL, in the only message, has its content continued with no chat template.
  const char *role;
  const char *content;
} AnekitMessage;

// Receives each piece of text as it comes, in whole characters, on the caller's thread. Return false to cancel:
// the call then succeeds, with the text so far. It may be NULL.
typedef bool (*AnekitTextCallback)(const char *text, void *context);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's `ANEKIT_ABI_VERSION`, to compare with the header's.
uint32_t anekit_abi_version(void);

// The release, such as "0.1.0".
const char *anekit_version(void);

enum AnekitErrorKind anekit_error_kind(const struct AnekitError *error);

// What went wrong, in one line.
const char *anekit_error_cause(const struct AnekitError *error);

// What to do about it, in one line.
const char *anekit_error_remedy(const struct AnekitError *error);

void anekit_error_free(struct AnekitError *error);

// Loads a Hub id, a checkpoint folder, a GGUF, Core ML, Core AI, MIL or ONNX model, or a compiled folder.
// Options: device, threads, quantize, tolerance, cache, adapter, context, function.
struct AnekitError *anekit_load(const char *path,
                                const struct AnekitOptions *options,
                                struct AnekitModel **out);

// Text: the device, such as "sim:m4". JSON: `function`, which takes this model, and for a graph its `inputs` and
// `outputs`, each with `name`, `dtype` and `shape`.
struct AnekitError *anekit_describe(const struct AnekitModel *model,
                                    struct AnekitResult **out);

// Runs a graph. The first run in each shape compiles it, and verifies it against fp32. Tensors: the outputs.
// Text: a Core ML classifier's label. JSON: `ms`, `output_error`, `ran_in_fp32`.
struct AnekitError *anekit_run(const struct AnekitModel *model,
                               const struct AnekitTensor *inputs,
                               size_t count,
                               struct AnekitResult **out);

// Says whether a model runs on a chip, and about how fast. With inputs it also compares the simulator with fp32.
// Options: chip, and those of `anekit_load` but device and context. Text: the verdict, such as "runs" or "blocked".
// JSON: the report, as `anekit check --json` gives it for each chip.
struct AnekitError *anekit_check(const char *path,
                                 const struct AnekitTensor *inputs,
                                 size_t count,
                                 const struct AnekitOptions *options,
                                 struct AnekitResult **out);

void anekit_model_free(struct AnekitModel *model);

struct AnekitError *anekit_options_new(struct AnekitOptions **out);

// Values are written as on the command line: "sim:m4", "64", "0.7", "true". The last for a key holds.
struct AnekitError *anekit_options_set(struct AnekitOptions *options, const char *key, const char *value);

// For loading and checking: receives what the user should know, such as a fallback to the processor. It may be
// called from any thread, for as long as the model or one of its requests lives. anekit itself prints nothing.
struct AnekitError *anekit_options_on_notice(struct AnekitOptions *options,
                                             void (*callback)(const char *notice, void *context),
                                             void *context);

void anekit_options_free(struct AnekitOptions *options);

// The ports that `shared` leaves out get fresh buffers. So one graph's output can be another's input, with no copy.
// Run the model once before, so that it is scaled for typical inputs.
struct AnekitError *anekit_request_new(const struct AnekitModel *model,
                                       const struct AnekitBinding *shared,
                                       size_t count,
                                       struct AnekitRequest **out);

// The buffer of an input or an output.
struct AnekitError *anekit_request_buffer(const struct AnekitRequest *request,
                                          const char *port,
                                          struct AnekitBuffer **out);

// Queues a run after those that use the same buffers.
struct AnekitError *anekit_request_submit(const struct AnekitRequest *request, struct AnekitTicket **out);

// Waits for the run to end, and frees the ticket. A failed run shows only here, so read its outputs afterwards.
struct AnekitError *anekit_ticket_wait(struct AnekitTicket *ticket);

void anekit_request_free(struct AnekitRequest *request);

// The tensor is converted, unless a value would be lost. Its name does not matter.
struct AnekitError *anekit_buffer_write(const struct AnekitBuffer *buffer, const struct AnekitTensor *tensor);

// Tensor: its contents, in the port's declared type.
struct AnekitError *anekit_buffer_read(const struct AnekitBuffer *buffer, struct AnekitResult **out);

void anekit_buffer_free(struct AnekitBuffer *buffer);

const char *anekit_result_text(const struct AnekitResult *result);

// One object.
const char *anekit_result_json(const struct AnekitResult *result);

// NULL past the last.
const struct AnekitTensor *anekit_result_tensor(const struct AnekitResult *result, size_t index);

void anekit_result_free(struct AnekitResult *result);

// Answers a conversation. Options: max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed, stop,
// json_schema. Text: the answer. JSON: `finish` ("stop", "length", "context" or "cancelled"), `prompt_tokens`, `tokens`.
struct AnekitError *anekit_generate(const struct AnekitModel *model,
                                    const struct AnekitMessage *messages,
                                    size_t count,
                                    const struct AnekitOptions *options,
                                    AnekitTextCallback callback,
                                    void *context,
                                    struct AnekitResult **out);

// Option: prompt, the name of one of the model's own, such as "query". Tensor: a row of fp32 for each text.
// JSON: `tokens`, and how many texts were `truncated`.
struct AnekitError *anekit_embed(const struct AnekitModel *model,
                                 const char *const *texts,
                                 size_t count,
                                 const struct AnekitOptions *options,
                                 struct AnekitResult **out);

// As `anekit_embed`, for the contents of a PNG, JPEG or WebP file.
struct AnekitError *anekit_embed_image(const struct AnekitModel *model,
                                       const uint8_t *bytes,
                                       size_t size,
                                       struct AnekitResult **out);

// Text: the first text's best label. JSON: `results`, for each text a list of `label` and `score`, best first, or
// of spans; and how many texts were `truncated`.
struct AnekitError *anekit_classify(const struct AnekitModel *model,
                                    const char *const *texts,
                                    size_t count,
                                    struct AnekitResult **out);

// As `anekit_classify`, for the contents of a PNG, JPEG or WebP file.
struct AnekitError *anekit_classify_image(const struct AnekitModel *model,
                                          const uint8_t *bytes,
                                          size_t size,
                                          struct AnekitResult **out);

// Writes down what is said in a sound file. The callback gets the text of each 30 seconds, which may be empty.
// Options: language, translate, prompt. Text: all of it. JSON: `language`, `audio_s`, and `segments` with `start`,
// `end` and `text`.
struct AnekitError *anekit_transcribe(const struct AnekitModel *model,
                                      const char *path,
                                      const struct AnekitOptions *options,
                                      AnekitTextCallback callback,
                                      void *context,
                                      struct AnekitResult **out);

// As `anekit_transcribe`, for one channel of samples from -1 to 1, at `rate` a second.
struct AnekitError *anekit_transcribe_samples(const struct AnekitModel *model,
                                              const float *samples,
                                              size_t count,
                                              uint32_t rate,
                                              const struct AnekitOptions *options,
                                              AnekitTextCallback callback,
                                              void *context,
                                              struct AnekitResult **out);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ANEKIT_H */
