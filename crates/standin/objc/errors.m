// Errors in Apple's domains and words.
#include "standin.h"

static NSString *const EngineDomain = @"com.apple.appleneuralengine";
static NSString *const CompilerDomain = @"com.apple.appleneuralengine.compiler";

static NSError *MakeError(NSString *domain, long code, NSString *text, NSError *underlying) {
    // A nil underlying error ends the list early.
    NSDictionary *details = [NSDictionary dictionaryWithObjectsAndKeys:text, NSLocalizedDescriptionKey,
                                                                       underlying, NSUnderlyingErrorKey, nil];
    return [NSError errorWithDomain:domain code:code userInfo:details];
}

bool Fail(NSError **error, long code, NSString *text) {
    if (error) *error = MakeError(EngineDomain, code, [text stringByAppendingString:@" (stand-in)"], nil);
    return false;
}

bool FailWithStatus(NSError **error, long code, NSString *text, unsigned status) {
    NSString *cause = [NSString stringWithFormat:@"underlying=0x%x", status];
    text = [text stringByAppendingString:@" (stand-in)"];
    if (error) *error = MakeError(EngineDomain, code, text, MakeError(EngineDomain, status, cause, nil));
    return false;
}

bool FailInference(NSError **error, unsigned status) {
    NSString *format = @"ANEProgramProcessRequestDirect() Failed with status=0x%x : Program Inference error";
    return Fail(error, 8, [NSString stringWithFormat:format, status]);
}

bool Refuse(NSError **error, NSString *reason) {
    NSString *cause = [NSString stringWithFormat:@"ANECCompile() FAILED: err=(%@)", reason];
    NSError *underlying = MakeError(CompilerDomain, 1, cause, nil);
    NSString *text = [NSString stringWithFormat:@"_ANECompiler : %@ (stand-in)", cause];
    if (error) *error = MakeError(CompilerDomain, 1, text, underlying);
    return false;
}

// Apple's errors give no reason or position, so the simulator's are shown only on request.
void Log(const char *text) {
    if (getenv("STAND_IN_LOG")) fprintf(stderr, "stand-in: %s\n", text);
}
