// The `client` route.
#include "standin.h"

@interface _ANEClient : NSObject
@end

static _ANEClient *sharedClient;

static _ANEModel *LiveModel(id model) { return Checked(model, [_ANEModel class]); }

static bool HasOptions(NSDictionary *options, NSError **error) {
    return
        [options isKindOfClass:[NSDictionary class]] || Fail(error, 26, @"the options are not a dictionary");
}

@implementation _ANEClient
+ (void)initialize {
    if (!sharedClient) sharedClient = [self alloc];
}
+ (id)sharedConnection {
    return sharedClient;
}
- (id)init {
    [self release];
    return nil;
}
- (void)dealloc {
    if (self == sharedClient) Die("the shared connection was released more often than retained");
    [super dealloc];
}

- (bool)compiledModelExistsFor:(_ANEModel *)model {
    return IsCached(LiveModel(model)->cacheKey);
}
- (void)purgeCompiledModel:(_ANEModel *)model {
    PurgeModel(LiveModel(model));
}
- (bool)compiledModelExistsMatchingHash:(NSString *)hash {
    return IsCached(hash);
}
- (void)purgeCompiledModelMatchingHash:(NSString *)hash {
    Purge(hash);
}

- (bool)compileModel:(_ANEModel *)model
             options:(NSDictionary *)options
                 qos:(uint32_t)qos
               error:(NSError **)error {
    NSString *fileName = [options objectForKey:@"kANEFNetPlistFilenameKey"];
    if (!fileName || ![[options objectForKey:@"kANEFModelType"] isEqual:@"kANEFModelMIL"])
        return Fail(error, 10, @"Cannot load network model.espresso.net");
    return CompileModel(LiveModel(model), fileName, error);
}
- (bool)loadModel:(_ANEModel *)model
          options:(NSDictionary *)options
              qos:(uint32_t)qos
            error:(NSError **)error {
    return HasOptions(options, error) && LoadModel(LiveModel(model), error);
}
- (bool)unloadModel:(_ANEModel *)model
            options:(NSDictionary *)options
                qos:(uint32_t)qos
              error:(NSError **)error {
    if (!HasOptions(options, error) || !UnloadModel(LiveModel(model), error)) return false;
    FreeSlot(model);
    return true;
}

- (bool)evaluateWithModel:(_ANEModel *)model
                  options:(NSDictionary *)options
                  request:(_ANERequest *)request
                      qos:(uint32_t)qos
                    error:(NSError **)error {
    return HasOptions(options, error) && Evaluate(model, request, error);
}
- (bool)doEvaluateDirectWithModel:(_ANEModel *)model
                          options:(NSDictionary *)options
                          request:(_ANERequest *)request
                              qos:(uint32_t)qos
                            error:(NSError **)error {
    return HasOptions(options, error) && Evaluate(model, request, error);
}
- (bool)evaluateRealTimeWithModel:(_ANEModel *)model
                          options:(NSDictionary *)options
                          request:(_ANERequest *)request
                            error:(NSError **)error {
    return HasOptions(options, error) && Evaluate(model, request, error);
}

// The rest fails as it is reported to.
- (bool)mapIOSurfacesWithModel:(_ANEModel *)model
                       request:(_ANERequest *)request
                cacheInference:(bool)cache
                         error:(NSError **)error {
    return Fail(error, 13, @"Program IOSurfaces map failure");
}
- (void)unmapIOSurfacesWithModel:(_ANEModel *)model request:(_ANERequest *)request {
}
- (bool)isVirtualClient {
    return false;
}
- (id)virtualClient {
    return nil;
}
- (bool)prepareChainingWithModel:(_ANEModel *)model
                         options:(NSDictionary *)options
                     chainingReq:(id)request
                             qos:(uint32_t)qos
                           error:(NSError **)error {
    return (request && ProgramOf(LiveModel(model))) || Fail(error, 15, @"Program chaining prepare error");
}
- (bool)buffersReadyWithModel:(_ANEModel *)model
                 inputBuffers:(id)buffers
                      options:(NSDictionary *)options
                          qos:(uint32_t)qos
                        error:(NSError **)error {
    return false;
}
- (bool)enqueueSetsWithModel:(_ANEModel *)model
                   outputSet:(id)set
                     options:(NSDictionary *)options
                         qos:(uint32_t)qos
                       error:(NSError **)error {
    return false;
}
@end
