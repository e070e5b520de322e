// Shared events, and the objects that attach them to a request.
#include "standin.h"

pthread_mutex_t engineLock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t engineChanged = PTHREAD_COND_INITIALIZER;

// Indexed by port, from 1. Several objects can share a port.
static uint64_t *eventValues;
static uint32_t lastPort;

uint64_t *ValueOf(IOSurfaceSharedEvent *event) { return &eventValues[event->port]; }

struct timespec After(uint64_t milliseconds) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    long nanoseconds = now.tv_nsec + milliseconds % 1000 * 1000000;
    return (struct timespec){now.tv_sec + milliseconds / 1000 + nanoseconds / 1000000000,
                             nanoseconds % 1000000000};
}

@implementation IOSurfaceSharedEvent
- (id)init {
    pthread_mutex_lock(&engineLock);
    port = ++lastPort;
    eventValues = realloc(eventValues, (port + 1) * sizeof *eventValues);
    *ValueOf(self) = 0;
    pthread_mutex_unlock(&engineLock);
    return self;
}
- (id)initWithMachPort:(uint32_t)existing {
    pthread_mutex_lock(&engineLock);
    port = existing <= lastPort ? existing : 0;
    pthread_mutex_unlock(&engineLock);
    if (port) return self;
    [self release];
    return nil;
}
- (uint32_t)eventPort {
    return port;
}
- (uint64_t)signaledValue {
    pthread_mutex_lock(&engineLock);
    uint64_t value = *ValueOf(self);
    pthread_mutex_unlock(&engineLock);
    return value;
}
- (void)setSignaledValue:(uint64_t)value {
    pthread_mutex_lock(&engineLock);
    *ValueOf(self) = MAX(*ValueOf(self), value);
    pthread_cond_broadcast(&engineChanged);
    pthread_mutex_unlock(&engineLock);
}
- (bool)waitUntilSignaledValue:(uint64_t)value timeoutMS:(uint64_t)timeout {
    struct timespec deadline = After(timeout);
    pthread_mutex_lock(&engineLock);
    while (*ValueOf(self) < value && !pthread_cond_timedwait(&engineChanged, &engineLock, &deadline))
        continue;
    bool reached = *ValueOf(self) >= value;
    pthread_mutex_unlock(&engineLock);
    return reached;
}
@end

@implementation EventValue
- (void)dealloc {
    [event release];
    [super dealloc];
}
@end

static id MakeEventValue(Class class, id event, uint64_t value, uint64_t type) {
    if (!event || type > 5) return nil;
    EventValue *made = Make(class);
    made->event = [Checked(event, [IOSurfaceSharedEvent class]) retain];
    made->value = value;
    return made;
}

@interface _ANESharedWaitEvent : EventValue
@end

@implementation _ANESharedWaitEvent
+ (id)waitEventWithValue:(uint64_t)value sharedEvent:(id)event eventType:(uint64_t)type {
    return MakeEventValue(self, event, value, type);
}
@end

@interface _ANESharedSignalEvent : EventValue
@end

@implementation _ANESharedSignalEvent
+ (id)signalEventWithValue:(uint64_t)value
               symbolIndex:(uint32_t)index
                 eventType:(int64_t)type
               sharedEvent:(id)event {
    return MakeEventValue(self, event, value, type);
}
@end

@implementation _ANESharedEvents
+ (id)sharedEventsWithSignalEvents:(NSArray *)signals waitEvents:(NSArray *)waits {
    for (id signal in signals) Checked(signal, [_ANESharedSignalEvent class]);
    for (id wait in waits) Checked(wait, [_ANESharedWaitEvent class]);
    _ANESharedEvents *events = Make(self);
    events->signals = [signals copy];
    events->waits = [waits copy];
    return events;
}
- (void)dealloc {
    [signals release];
    [waits release];
    [super dealloc];
}
@end
