// A model's life on both Objective-C routes: compiled, loaded, unloaded.
#include "standin.h"

// Guards what loading and unloading change in any model.
static pthread_mutex_t modelLock = PTHREAD_MUTEX_INITIALIZER;

_ANEModel *MakeModel(NSString *folder, NSString *cacheKey, Route route) {
    _ANEModel *model = Make([_ANEModel class]);
    model->route = route;
    model->folder = [folder copy];
    model->cacheKey = [cacheKey copy];
    return model;
}

static void SetFresh(_ANEModel *model, Compiled *compiled) {
    pthread_mutex_lock(&modelLock);
    [model->fresh autorelease];
    model->fresh = [compiled retain];
    pthread_mutex_unlock(&modelLock);
}

static id Borrow(id *field) {
    pthread_mutex_lock(&modelLock);
    id object = [*field retain];
    pthread_mutex_unlock(&modelLock);
    return [object autorelease];
}

Loaded *ProgramOf(_ANEModel *model) { return Borrow(&model->loaded); }

NSDictionary *AttributesOf(_ANEModel *model) {
    return Borrow(&model->attributes) ?: [NSDictionary dictionary];
}

bool CompileModel(_ANEModel *model, NSString *fileName, NSError **error) {
    Compiled *fresh = nil;
    NSString *path = [model->folder stringByAppendingPathComponent:fileName];
    if (!Compile(path, model->cacheKey, model->route, &fresh, error)) return false;
    if (fresh) SetFresh(model, fresh);
    return true;
}

void PurgeModel(_ANEModel *model) {
    Purge(model->cacheKey);
    SetFresh(model, nil);
}

bool LoadModel(_ANEModel *model, NSError **error) {
    if (ProgramOf(model)) return true;
    if (!Exists(model->folder))
        return Fail(error, 16, [@"file not found: " stringByAppendingString:model->folder]);
    Compiled *fresh = Borrow(&model->fresh), *compiled = fresh ?: Cached(model->cacheKey);
    if (!compiled) return Fail(error, 23, @"the program has not been compiled");
    if (!fresh && Fault("stale-cache", model->route)) return Fail(error, 6, @"Program load failure");
    FreeSlot(model);
    Loaded *program = Load(compiled, model->cacheKey, model->route, error);
    if (!program) return false;
    NSDictionary *attributes = Attributes(program);
    pthread_mutex_lock(&modelLock);
    if (model->loaded) Die("two threads loaded one model at once");
    [model->attributes autorelease];
    model->attributes = [attributes retain];
    model->loaded = [program retain];
    model->holdsSlot = true;
    pthread_mutex_unlock(&modelLock);
    return true;
}

// Work that is still queued fails.
bool UnloadModel(_ANEModel *model, NSError **error) {
    pthread_mutex_lock(&modelLock);
    Loaded *program = model->loaded;
    model->loaded = nil;
    pthread_mutex_unlock(&modelLock);
    if (!program) return Fail(error, 23, @"the program is not loaded");
    SetFresh(model, nil);
    pthread_mutex_lock(&engineLock);
    program->unloaded = true;
    pthread_cond_broadcast(&engineChanged);
    pthread_mutex_unlock(&engineLock);
    [program release];
    return true;
}

// A model that was never unloaded keeps its place for good.
void FreeSlot(_ANEModel *model) {
    pthread_mutex_lock(&modelLock);
    if (model->holdsSlot && !model->loaded) {
        Count(Programs, -1);
        model->holdsSlot = false;
    }
    pthread_mutex_unlock(&modelLock);
}

@implementation _ANEModel
+ (id)modelAtURL:(NSURL *)url key:(NSString *)key {
    if (!url || !key || ![Checked(url, [NSURL class]) isFileURL]) return nil;
    NSString *cacheKey = [NSString stringWithFormat:@"%@\n%@", [url path], Checked(key, [NSString class])];
    return MakeModel([url path], cacheKey, Client);
}
- (NSDictionary *)modelAttributes {
    return AttributesOf(self);
}
- (NSString *)cacheURLIdentifier {
    return TextDigest(cacheKey);
}
- (uint64_t)programHandle {
    return (uintptr_t)ProgramOf(self);
}
- (uint64_t)intermediateBufferHandle {
    return 0;
}
- (int8_t)queueDepth {
    return QueueDepth;
}
- (uint64_t)state {
    return ProgramOf(self) ? 3 : 1;
}
- (uint32_t)perfStatsMask {
    return statsMask;
}
- (void)setPerfStatsMask:(uint32_t)mask {
    statsMask = mask;
}
- (void)dealloc {
    [folder release];
    [cacheKey release];
    [fresh release];
    [loaded release];
    [attributes release];
    [super dealloc];
}
@end
