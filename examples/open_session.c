// Runs a bundle's native session from C: open_session GRAPH LIBRARY
// The two paths are `model` and `library` in the manifest's first entry under `faster`.
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (status) {
        fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
        exit(1);
    }
}

int main(int count, char **arguments) {
    if (count != 3) {
        fputs("usage: open_session GRAPH LIBRARY\n", stderr);
        return 2;
    }
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));
    check(ort->CreateSessionOptions(&options));
    check(ort->SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
    // This fails on a CPU that the kernels are not for. The manifest's `session` suits any.
    check(ort->RegisterCustomOpsLibrary_V2(options, arguments[2]));
    check(ort->CreateSession(env, arguments[1], options, &session));

    // The rest is as for any model. This one takes `x`, an image, and gives `y`.
    static float pixels[3 * 32 * 32];
    for (int i = 0; i < 3 * 32 * 32; i++) {
        pixels[i] = (float)(i % 7) / 7;
    }
    const int64_t shape[] = {1, 3, 32, 32};
    const char *input_name = "x", *output_name = "y";
    OrtMemoryInfo *memory;
    OrtValue *x, *y = NULL;
    float *result;
    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    check(ort->CreateTensorWithDataAsOrtValue(memory, pixels, sizeof pixels, shape, 4,
                                              ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));
    check(ort->Run(session, NULL, &input_name, (const OrtValue *const *)&x, 1, &output_name, 1, &y));
    check(ort->GetTensorMutableData(y, (void **)&result));
    printf("%.9g\n", result[0]);

    ort->ReleaseValue(y);
    ort->ReleaseValue(x);
    ort->ReleaseMemoryInfo(memory);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return 0;
}
