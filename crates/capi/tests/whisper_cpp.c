// Makes whisper.cpp's calls in its order, and compares the encoder's output with PyTorch's.
// Usage: whisper_cpp LIBRARY BUNDLE MEL.f16 EXPECTED.f32

#include <assert.h>
#include <dlfcn.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { MEL, POSITIONS, OUTPUT };

static char *within(const char *folder, const char *name) {
    static char paths[4][4096];
    static int next;
    char *path = paths[next++ % 4];
    snprintf(path, sizeof *paths, "%s/%s", folder, name);
    return path;
}

static void *contents(const char *path, size_t size) {
    FILE *file = fopen(path, "rb");
    void *data = malloc(size);
    assert(file && fread(data, 1, size, file) == size && fgetc(file) == EOF);
    fclose(file);
    return data;
}

static double widened(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    if (exponent == 31) return NAN;
    return (half >> 15 ? -1 : 1) * (exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24));
}

int main(int count, char **arguments) {
    assert(count == 5);
    const char *bundle = arguments[2];
    void *library = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
    assert(library);
    void *(*compile)(const char *, const char *, uint64_t, const char **, size_t *, size_t, const char **, size_t *, size_t);
    int (*set)(void *, const char *, const uint16_t *, size_t), (*get)(void *, const char *, uint16_t *, size_t);
    int (*execute)(void *);
    void (*release)(void *);
    assert((*(void **)&compile = dlsym(library, "ane_e5rt_program_compile")));
    assert((*(void **)&set = dlsym(library, "ane_e5rt_program_set_input_fp16")));
    assert((*(void **)&get = dlsym(library, "ane_e5rt_program_get_output_fp16")));
    assert((*(void **)&execute = dlsym(library, "ane_e5rt_program_execute")));
    assert((*(void **)&release = dlsym(library, "ane_e5rt_program_release")));

    char words[3][256];
    const char *names[3];
    size_t counts[3], sizes[3];
    FILE *ports = fopen(within(bundle, "ports.txt"), "r");
    for (int port = MEL; port <= OUTPUT; port++) {
        assert(fscanf(ports, "%255s %zu", words[port], &counts[port]) == 2);
        names[port] = words[port], sizes[port] = 2 * counts[port];
    }
    fclose(ports);
    const char *mil = within(bundle, "model.mil"), *cache = within(bundle, "cache");
    assert(!compile(mil, cache, 4, names, sizes, 2, names + OUTPUT, sizes + MEL, 1));
    void *program = compile(mil, cache, 4, names, sizes, 2, names + OUTPUT, sizes + OUTPUT, 1);
    assert(program);

    uint16_t *positions = contents(within(bundle, "pos.f16"), sizes[POSITIONS]), *mel = contents(arguments[3], sizes[MEL]);
    uint16_t *found = malloc(sizes[OUTPUT]);
    float *expected = contents(arguments[4], counts[OUTPUT] * sizeof(float));
    assert(!set(program, names[POSITIONS], positions, counts[POSITIONS]));
    free(positions);
    for (int window = 0; window < 2; window++) {
        assert(!set(program, names[MEL], mel, counts[MEL]) && !execute(program));
        assert(!get(program, names[OUTPUT], found, counts[OUTPUT]));
        double both = 0, ours = 0, theirs = 0;
        for (size_t index = 0; index < counts[OUTPUT]; index++) {
            double value = widened(found[index]);
            both += value * expected[index], ours += value * value, theirs += expected[index] * expected[index];
        }
        printf("cosine %.6f\n", both / sqrt(ours * theirs));
        assert(both / sqrt(ours * theirs) >= 0.999 && fabs(ours / theirs - 1) < 0.02);
    }
    // whisper.cpp reads no status, so a failure must not leave the last window's output.
    assert(set(program, names[MEL], mel, 7) && execute(program) && get(program, names[OUTPUT], found, counts[OUTPUT]));
    assert(isnan(widened(found[0])));

    release(program);
    free(mel), free(found), free(expected);
    return dlclose(library);
}
