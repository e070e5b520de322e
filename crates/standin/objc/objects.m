// Counts what is alive, and catches the use of what is not.
#include "standin.h"

static long counters[MostInFlight + 1];

void Die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("stand-in: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    abort();
}

long Count(Counter counter, long change) { return __sync_add_and_fetch(&counters[counter], change); }

void RaiseMark(Counter counter, long level) {
    __atomic_fetch_max(&counters[counter], level, __ATOMIC_SEQ_CST);
}

@interface Freed : Tracked
@end

@implementation Freed
- (id)retain { Die("a freed object was retained"); }
- (oneway void)release { Die("a freed object was released"); }
- (id)autorelease { Die("a freed object was autoreleased"); }
- (NSMethodSignature *)methodSignatureForSelector:(SEL)selector {
    Die("a freed object was sent %s", sel_getName(selector));
}
@end

// Keeps the memory of the latest freed objects from being used again.
static void Quarantine(id object) {
    enum { Length = 1 << 14 };
    static void *ring[Length];
    static _Atomic size_t next;
    object_setClass(object, [Freed class]);
    id oldest = __atomic_exchange_n(&ring[next++ % Length], (void *)object, __ATOMIC_SEQ_CST);
    if (oldest) NSDeallocateObject(oldest);
}

@implementation Tracked
+ (Counter)counter { return Objects; }
+ (id)allocWithZone:(NSZone *)zone {
    Count([self counter], 1);
    return [super allocWithZone:zone];
}
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wobjc-missing-super-calls"
- (void)dealloc {
    Count([[self class] counter], -1);
    Quarantine(self);
}
#pragma clang diagnostic pop
@end

@implementation FactoryMade
- (id)init {
    [self release];
    return nil;
}
@end

id Make(Class class) { return [[class alloc] autorelease]; }

id Checked(id object, Class class) {
    if ([object isKindOfClass:class]) return object;
    Die("expected a live %s, but got %s", class_getName(class), object ? object_getClassName(object) : "nil");
}
