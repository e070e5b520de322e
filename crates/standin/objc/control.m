// Start-up, and the functions with which tests steer the stand-in.
#include <objc/thr.h>

#include "standin.h"

void stand_in_misbehave(const char *spec) {
    SetFaults(spec, false);
    ForgetLoads();
}

long stand_in_count(const char *name) {
    static const char *const names[] = {
        [Objects] = "objects",     [Surfaces] = "surfaces",         [Programs] = "programs",
        [Handles] = "e5rt_handles", [Compiles] = "compiles",         [Evaluations] = "evaluations",
        [MostPrograms] = "most_programs", [MostInFlight] = "most_in_flight",
    };
    for (Counter counter = 0; counter <= MostInFlight; counter++)
        if (!strcmp(name, names[counter])) return Count(counter, 0);
    Die("there is no count named %s", name);
}

id stand_in_event(void) { return [IOSurfaceSharedEvent new]; }

const char *stand_in_processor(void) { return getenv("STAND_IN_PROCESSOR") ?: "Apple M4"; }

// GNUstep's classes can deadlock or crash when several threads are the first to use them at once.
static void InitialiseClasses(void) {
    NSString *text = [NSString stringWithFormat:@"%@ %d", [NSNumber numberWithLong:1 << 20], 1];
    NSString *path = [NSTemporaryDirectory() stringByAppendingPathComponent:text];
    NSMutableArray *things = [NSMutableArray arrayWithObject:[[NSURL fileURLWithPath:path] path]];
    NSError *error;
    Refuse(&error, TextDigest([NSString stringWithUTF8String:[path fileSystemRepresentation]]));
    [things addObject:[error localizedDescription]];
    [things addObject:[NSException exceptionWithName:text reason:text userInfo:nil]];
    [things addObject:[NSMutableSet setWithArray:[[things copy] autorelease]]];
    [things description];
    int count = objc_getClassList(NULL, 0);
    Class classes[count];
    objc_getClassList(classes, count);
    for (int index = 0; index < count; index++)
        for (Class above = classes[index]; above; above = class_getSuperclass(above))
            if (above == [Tracked class]) [classes[index] class];
}

__attribute__((visibility("hidden"))) void StartStandIn(void) {
    // GCC's runtime frees old dispatch tables at once while it believes that there is one thread.
    objc_thread_add();
    SetFaults(getenv("STAND_IN_FAULTS") ?: "", true);
    @autoreleasepool {
        StartCompiler();
        InitialiseClasses();
    }
}
