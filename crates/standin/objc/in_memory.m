// The `in-memory` route, which despite its name reads files that the caller has to write.
#include "standin.h"

static NSString *const ModelPath = @"@model_path/";

@interface _ANEInMemoryModelDescriptor : FactoryMade {
  @public
    // The digest of each file, by its path in the model's folder.
    NSMutableDictionary *digests;
    NSString *identifier;
}
@end

@implementation _ANEInMemoryModelDescriptor
+ (id)modelWithMILText:(NSData *)text weights:(NSDictionary *)weights optionsPlist:(NSData *)options {
    if (![text isKindOfClass:[NSData class]] || !weights) return nil;
    _ANEInMemoryModelDescriptor *descriptor = Make(self);
    descriptor->digests =
        [[NSMutableDictionary alloc] initWithObjectsAndKeys:Digest(text), @"model.mil", nil];
    NSMutableString *allWeights = [NSMutableString string];
    for (NSString *path in [[weights allKeys] sortedArrayUsingSelector:@selector(compare:)]) {
        NSDictionary *blob = Checked([weights objectForKey:path], [NSDictionary class]);
        if (![path hasPrefix:ModelPath] || ![blob objectForKey:@"offset"]) return nil;
        NSString *digest = Digest(Checked([blob objectForKey:@"data"], [NSData class]));
        [descriptor->digests setObject:digest forKey:[path substringFromIndex:[ModelPath length]]];
        [allWeights appendString:digest];
    }
    descriptor->identifier =
        [[NSString alloc] initWithFormat:@"%@_%@_%@", Digest(text), TextDigest(allWeights), Digest(options)];
    return descriptor;
}
- (void)dealloc {
    [digests release];
    [identifier release];
    [super dealloc];
}
@end

@interface _ANEInMemoryModel : FactoryMade {
    _ANEInMemoryModelDescriptor *descriptor;
    _ANEModel *model;
}
@end

// Without options the model type is lost.
static bool KeepsModelType(NSDictionary *options, NSError **error) {
    return options || Fail(error, 10, @"Cannot load network model.espresso.net");
}

static bool VerifyBundle(NSString *folder, NSDictionary *digests, NSError **error) {
    for (NSString *name in digests) {
        bool matches;
        @autoreleasepool {
            NSData *contents = Contents([folder stringByAppendingPathComponent:name]);
            matches = contents && [Digest(contents) isEqual:[digests objectForKey:name]];
        }
        if (!matches)
            return Fail(error, 10,
                        [@"verifyBundleAtPath: missing or changed: " stringByAppendingString:name]);
    }
    return true;
}

@implementation _ANEInMemoryModel
+ (id)inMemoryModelWithDescriptor:(_ANEInMemoryModelDescriptor *)descriptor {
    if (!descriptor) return nil;
    _ANEInMemoryModel *made = Make(self);
    made->descriptor = [Checked(descriptor, [_ANEInMemoryModelDescriptor class]) retain];
    NSString *folder = [NSTemporaryDirectory() stringByAppendingPathComponent:descriptor->identifier];
    made->model = [MakeModel(folder, descriptor->identifier, InMemory) retain];
    return made;
}
- (NSString *)hexStringIdentifier {
    return descriptor->identifier;
}
- (NSString *)localModelPath {
    return model->folder;
}
- (_ANEModel *)model {
    return model;
}
- (NSDictionary *)modelAttributes {
    return AttributesOf(model);
}
- (int8_t)queueDepth {
    return QueueDepth;
}
- (bool)compiledModelExists {
    return IsCached(model->cacheKey);
}
- (void)purgeCompiledModel {
    PurgeModel(model);
}

- (bool)compileWithQoS:(uint32_t)qos options:(NSDictionary *)options error:(NSError **)error {
    // The wrapper's own file leaves a folder behind even when the compile fails.
    MakeFolder(model->folder);
    FILE *own = fopen([[model->folder stringByAppendingPathComponent:@"net.plist"] UTF8String], "w");
    if (own) fclose(own);
    return KeepsModelType(options, error) && VerifyBundle(model->folder, descriptor->digests, error) &&
           CompileModel(model, @"model.mil", error);
}
- (bool)loadWithQoS:(uint32_t)qos options:(NSDictionary *)options error:(NSError **)error {
    return KeepsModelType(options, error) && VerifyBundle(model->folder, descriptor->digests, error) &&
           LoadModel(model, error);
}
- (bool)evaluateWithQoS:(uint32_t)qos
                options:(NSDictionary *)options
                request:(_ANERequest *)request
                  error:(NSError **)error {
    return KeepsModelType(options, error) && Evaluate(model, request, error);
}
// Identical programs share the folder, and lose it too. The program's place is kept until `dealloc`.
- (bool)unloadWithQoS:(uint32_t)qos error:(NSError **)error {
    RemoveFolder(model->folder);
    return UnloadModel(model, error);
}
- (void)dealloc {
    if (model) FreeSlot(model);
    [model release];
    [descriptor release];
    [super dealloc];
}
@end
