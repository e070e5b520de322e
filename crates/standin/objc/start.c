// On its own, so that it can be linked after the constructor that registers the classes.
void StartStandIn(void);

__attribute__((constructor)) static void start(void) { StartStandIn(); }
