// What objc2 expects of an Objective-C runtime and GCC's lacks.
#import <Foundation/Foundation.h>
#include <objc/thr.h>

id objc_retain(id object) { return [object retain]; }
void objc_release(id object) { [object release]; }
id objc_autorelease(id object) { return [object autorelease]; }
id objc_autoreleaseReturnValue(id object) { return [object autorelease]; }
id objc_retainAutoreleasedReturnValue(id object) { return [object retain]; }
void *objc_autoreleasePoolPush(void) { return [[NSAutoreleasePool alloc] init]; }
void objc_autoreleasePoolPop(void *pool) { [(id)pool release]; }

// GCC's header has this one only inline.
Class exported_object_getClass(id object) __asm__("object_getClass");
Class exported_object_getClass(id object) { return object ? *(Class *)object : Nil; }

// While the runtime believes in one thread, it frees dispatch tables that others are reading.
__attribute__((constructor)) static void announce_threads(void) { objc_thread_add(); }

static BOOL is_used(Class class) {
  static const char *const roots[] = {
      "NSArray", "NSAutoreleasePool", "NSCharacterSet", "NSCondition", "NSData",   "NSDate", "NSDictionary",
      "NSError", "NSEnumerator",      "NSException",    "NSLock",      "NSString", "NSSet",  "NSValue",
      "NSURL",   "NSFileManager",     "NSRecursiveLock"};
  const char *name = class_getName(class);
  if (strstr(name, "ANE") || strstr(name, "IOSurface")) return YES;
  for (; class; class = class_getSuperclass(class))
    for (size_t i = 0; i < sizeof roots / sizeof *roots; i++)
      if (!strcmp(class_getName(class), roots[i])) return YES;
  return NO;
}

// A class's first message is not safe from two threads at once, so one thread sends them all beforehand.
void anekit_shim_initialize_classes(void) {
  [NSThread currentThread];
  int count = objc_getClassList(NULL, 0);
  Class *classes = calloc(count, sizeof(Class));
  count = objc_getClassList(classes, count);
  for (int i = 0; i < count; i++) {
    if (!is_used(classes[i])) continue;
    [classes[i] class];
    class_respondsToSelector(classes[i], @selector(class)); // Installs the instances' dispatch table.
  }
  free(classes);
  NSTemporaryDirectory();
}
