// What the machine says about itself.
#include "standin.h"

// The M1's engine is h13, and so on.
static int Architecture(void) {
    const char *digit = strpbrk(stand_in_processor(), "0123456789");
    return 12 + (digit ? atoi(digit) : 0);
}

@interface _ANEDeviceInfo : FactoryMade
@end

@implementation _ANEDeviceInfo
+ (bool)hasANE { return !Fault("no-engine", AnyRoute); }
+ (bool)isVirtualMachine { return false; }
+ (NSString *)aneArchitectureType {
    return Fault("no-engine", AnyRoute) ? nil : [NSString stringWithFormat:@"h%dg", Architecture()];
}
+ (NSString *)aneSubType { return [NSString stringWithFormat:@"h%d", Architecture()]; }
+ (uint32_t)numANEs { return strstr(stand_in_processor(), "Ultra") ? 2 : 1; }
+ (uint32_t)numANECores { return 16; }
+ (int64_t)aneBoardType { return 0; }
+ (NSString *)buildVersion { return @"stand-in"; }
+ (NSString *)productName { return @"stand-in"; }
@end

@interface _ANEQoSMapper : FactoryMade
@end

@implementation _ANEQoSMapper
+ (uint32_t)aneDefaultTaskQoS { return 21; }
@end

@interface _ANEVirtualClient : FactoryMade
@end

@implementation _ANEVirtualClient
+ (id)sharedConnection { return nil; }
@end
