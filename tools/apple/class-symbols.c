// Prints C that defines the symbol `_OBJC_CLASS_Name`, which objc2 links to, for each Foundation class named.
// GCC keeps its class structures private, and the runtime is not up yet when symbols are bound, so each one
// is an indirect symbol at a measured distance from a symbol that the library does export.
#include <objc/runtime.h>
#include <stdio.h>

extern char __objc_class_name_NSObject;

int main(int count, char **names) {
  puts("extern char __objc_class_name_NSObject;");
  for (int i = 1; i < count; i++) {
    char *class = (char *)objc_getClass(names[i]);
    if (!class) {
      fprintf(stderr, "GNUstep has no class %s\n", names[i]);
      return 1;
    }
    printf("static void *find_%s(void) { return &__objc_class_name_NSObject + %td; }\n", names[i],
           class - &__objc_class_name_NSObject);
    printf("void _OBJC_CLASS_%s(void) __attribute__((ifunc(\"find_%s\")));\n", names[i], names[i]);
  }
  return 0;
}
