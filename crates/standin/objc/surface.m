// IOSurface's C functions. As on a Mac, a surface is an object.
#include "standin.h"

enum { PageBytes = 16384, ReadOnly = 1 };
static const int32_t NotLocked = 0xe00002cc;

NSString *const kIOSurfaceWidth = @"IOSurfaceWidth", *const kIOSurfaceHeight = @"IOSurfaceHeight",
                *const kIOSurfaceBytesPerRow = @"IOSurfaceBytesPerRow",
                *const kIOSurfaceAllocSize = @"IOSurfaceAllocSize",
                *const kIOSurfaceBytesPerElement = @"IOSurfaceBytesPerElement",
                *const kIOSurfacePixelFormat = @"IOSurfacePixelFormat";

@implementation Surface
+ (Counter)counter {
    return Surfaces;
}
- (void)dealloc {
    free(bytes);
    [super dealloc];
}
@end

// No source promises that new memory is zeroed.
Surface *NewSurface(Class class, size_t size) {
    void *bytes;
    if (!size || posix_memalign(&bytes, PageBytes, size)) return nil;
    Surface *surface = [class new];
    surface->bytes = memset(bytes, Garbage, size);
    surface->size = size;
    return surface;
}

static Surface *LiveSurface(IOSurfaceRef surface) { return Checked((id)surface, [Surface class]); }

IOSurfaceRef IOSurfaceCreate(NSDictionary *properties) {
    Checked(properties, [NSDictionary class]);
    size_t width = [[properties objectForKey:kIOSurfaceWidth] unsignedLongValue];
    size_t height = [[properties objectForKey:kIOSurfaceHeight] unsignedLongValue];
    size_t element = [[properties objectForKey:kIOSurfaceBytesPerElement] unsignedLongValue] ?: 1;
    size_t row = [[properties objectForKey:kIOSurfaceBytesPerRow] unsignedLongValue] ?: width * element;
    size_t size = [[properties objectForKey:kIOSurfaceAllocSize] unsignedLongValue] ?: row * height;
    if (row < width * element || size < row * height) return NULL;
    return (IOSurfaceRef)NewSurface([Surface class], size);
}

int32_t IOSurfaceLock(IOSurfaceRef surface, uint32_t options, uint32_t *seed) {
    LiveSurface(surface)->locks[options & ReadOnly]++;
    if (seed) *seed = 0;
    return 0;
}

int32_t IOSurfaceUnlock(IOSurfaceRef surface, uint32_t options, uint32_t *seed) {
    _Atomic long *locks = &LiveSurface(surface)->locks[options & ReadOnly];
    if (seed) *seed = 0;
    if (--*locks >= 0) return 0;
    ++*locks;
    return NotLocked;
}

void *IOSurfaceGetBaseAddress(IOSurfaceRef surface) { return LiveSurface(surface)->bytes; }

size_t IOSurfaceGetAllocSize(IOSurfaceRef surface) { return LiveSurface(surface)->size; }

const void *CFRetain(const void *object) { return [Checked((id)object, [NSObject class]) retain]; }

void CFRelease(const void *object) { [Checked((id)object, [NSObject class]) release]; }

@implementation _ANEIOSurfaceObject
static id WrapSurface(IOSurfaceRef surface) {
    if (!surface) return nil;
    _ANEIOSurfaceObject *object = Make([_ANEIOSurfaceObject class]);
    object->surface = [LiveSurface(surface) retain];
    return object;
}
+ (id)objectWithIOSurface:(IOSurfaceRef)surface {
    return WrapSurface(surface);
}
// The offset is reported to have no effect.
+ (id)objectWithIOSurface:(IOSurfaceRef)surface startOffset:(NSNumber *)offset {
    return WrapSurface(surface);
}
- (IOSurfaceRef)ioSurface {
    return (IOSurfaceRef)surface;
}
- (void)dealloc {
    [surface release];
    [super dealloc];
}
@end
