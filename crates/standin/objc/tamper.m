// Takes methods and functions away, or changes their types, before anything has used them.
#include <link.h>
#include <sys/mman.h>

#include "standin.h"

// How GCC's runtime lays out a method.
typedef struct {
    SEL name;
    const char *types;
} MethodHead;

static bool ChangeMethods(const char *selector, void change(MethodHead *)) {
    int count = objc_getClassList(NULL, 0);
    Class classes[count];
    objc_getClassList(classes, count);
    bool found = false;
    for (int index = 0; index < count; index++) {
        const char *name = class_getName(classes[index]);
        if (strncmp(name, "_ANE", 4) && strcmp(name, "IOSurfaceSharedEvent")) continue;
        Class sides[] = {classes[index], objc_getMetaClass(name)};
        for (int side = 0; side < 2; side++) {
            Method *methods = class_copyMethodList(sides[side], NULL);
            for (Method *method = methods; method && *method; method++) {
                if (strcmp(sel_getName(method_getName(*method)), selector)) continue;
                change((MethodHead *)*method);
                found = true;
            }
            free(methods);
        }
    }
    return found;
}

static void Rename(MethodHead *method) { method->name = sel_registerName("removedByStandIn"); }

static void ReturnDouble(MethodHead *method) {
    char *types;
    if (asprintf(&types, "d%s", objc_skip_typespec(method->types)) < 0) Die("out of memory");
    method->types = types;
}

// dlsym passes over a symbol whose value is 0.
static bool RemoveFunction(const char *name) {
    ElfW(Addr) tables[DT_SYMTAB + 1] = {0};
    for (ElfW(Dyn) *entry = _DYNAMIC; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag <= DT_SYMTAB) tables[entry->d_tag] = entry->d_un.d_ptr;
    ElfW(Sym) *symbols = (ElfW(Sym) *)tables[DT_SYMTAB];
    Elf32_Word count = ((Elf32_Word *)tables[DT_HASH])[1];
    for (ElfW(Sym) *symbol = symbols; symbol < symbols + count; symbol++) {
        if (!symbol->st_value || strcmp((char *)tables[DT_STRTAB] + symbol->st_name, name)) continue;
        uintptr_t page = (uintptr_t)&symbol->st_value & -(uintptr_t)getpagesize();
        if (mprotect((void *)page, 1, PROT_READ | PROT_WRITE | PROT_EXEC)) Die("cannot remove %s", name);
        symbol->st_value = 0;
        return true;
    }
    return false;
}

void RemoveSymbol(const char *name) {
    if (!ChangeMethods(name, Rename) && !RemoveFunction(name))
        Die("there is no selector or function %s", name);
}

void ChangeEncoding(const char *selector) {
    if (!ChangeMethods(selector, ReturnDouble)) Die("there is no selector %s", selector);
}
