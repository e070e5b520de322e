// Evaluation: at once without a completion handler, and otherwise in turn on the engine's thread.
#include "standin.h"

enum { FullQueueWaitMs = 10000, EarlyHandlerWaitMs = 2000 };

typedef struct Job {
    struct Job *next;
    Loaded *program;
    _ANERequest *request;
    Binding binding;
    int handlerCalls;
    // Set for a caller that is waiting until the handler has run.
    bool *finished;
} Job;

static Job *firstJob;

static bool EventsAllow(Job *job) {
    if (!job->request->events || job->program->unloaded) return true;
    for (EventValue *wait in job->request->events->waits)
        if (*ValueOf(wait->event) < wait->value) return false;
    return true;
}

// A job that waits for an event holds up those that share its program or a surface, and no others.
static Job *TakeJob(void) {
    static unsigned long scan;
    scan++;
    for (Job **link = &firstJob, *job; (job = *link); link = &job->next) {
        const size_t *counts = job->program->procedures[job->binding.procedure].counts;
        bool isReady = job->program->heldUpInScan != scan && EventsAllow(job);
        for (int side = 0; side < 2; side++)
            for (size_t at = 0; at < counts[side]; at++)
                isReady &= job->binding.surfaces[side][at]->heldUpInScan != scan;
        if (isReady) {
            *link = job->next;
            return job;
        }
        job->program->heldUpInScan = scan;
        for (int side = 0; side < 2; side++)
            for (size_t at = 0; at < counts[side]; at++) job->binding.surfaces[side][at]->heldUpInScan = scan;
    }
    return NULL;
}

static void Complete(Job *job) {
    NSError *error = nil;
    _ANERequest *request = job->request;
    bool succeeded = Run(job->program, &job->binding, &error);
    Handler handler = Block_copy(request->handler);
    pthread_mutex_lock(&engineLock);
    if (succeeded && request->events)
        for (EventValue *signal in request->events->signals)
            *ValueOf(signal->event) = MAX(*ValueOf(signal->event), signal->value);
    job->program->inFlight--;
    request->inFlight = false;
    pthread_cond_broadcast(&engineChanged);
    pthread_mutex_unlock(&engineLock);
    // First, so that a test which the handler wakes does not count these as leaks.
    [request release];
    [job->program release];
    for (int call = 0; call < job->handlerCalls; call++) handler(succeeded, error);
    Block_release(handler);
}

static void *WorkOffQueue(void *unused) {
    for (;;) @autoreleasepool {
        Job *job;
        pthread_mutex_lock(&engineLock);
        while (!(job = TakeJob())) pthread_cond_wait(&engineChanged, &engineLock);
        pthread_mutex_unlock(&engineLock);
        Complete(job);
        pthread_mutex_lock(&engineLock);
        if (job->finished) *job->finished = true;
        free(job);
        pthread_cond_broadcast(&engineChanged);
        pthread_mutex_unlock(&engineLock);
    }
}

void StartThread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, body, argument)) Die("cannot start a thread");
    pthread_detach(thread);
}

static void StartQueue(void) { StartThread(WorkOffQueue, NULL); }

// The mark counts a request that finds the queue full, so that a test can see it.
static bool WaitForRoom(Loaded *program) {
    RaiseMark(MostInFlight, program->inFlight + 1);
    struct timespec deadline = After(FullQueueWaitMs);
    while (program->inFlight >= QueueDepth)
        if (pthread_cond_timedwait(&engineChanged, &engineLock, &deadline)) return false;
    return true;
}

static bool Enqueue(Loaded *program, _ANERequest *request, const Binding *binding) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, StartQueue);
    Route route = program->route;
    // Events are reported to hang on this route.
    if (request->events && route == InMemory) return true;
    pthread_mutex_lock(&engineLock);
    bool accepted = WaitForRoom(program) && !request->inFlight;
    if (accepted) {
        Job *job = malloc(sizeof *job), **link = &firstJob;
        int calls = Fault("handler-never", route) ? 0 : Fault("handler-twice", route) ? 2 : 1;
        *job = (Job){NULL, [program retain], [request retain], *binding, calls};
        request->inFlight = true;
        program->inFlight++;
        while (*link) link = &(*link)->next;
        *link = job;
        pthread_cond_broadcast(&engineChanged);
        if (EventsAllow(job) && Fault("handler-early", route)) {
            bool finished = false;
            job->finished = &finished;
            struct timespec deadline = After(EarlyHandlerWaitMs);
            while (!finished && !pthread_cond_timedwait(&engineChanged, &engineLock, &deadline)) continue;
            if (!finished) job->finished = NULL;
        }
    }
    pthread_mutex_unlock(&engineLock);
    return accepted;
}

static void *ReportFailure(void *handler) {
    @autoreleasepool {
        NSError *error;
        FailInference(&error, 0x16);
        ((Handler)handler)(false, error);
        Block_release(handler);
    }
    return NULL;
}

bool Evaluate(_ANEModel *model, _ANERequest *request, NSError **error) {
    Route route = ((_ANEModel *)Checked(model, [_ANEModel class]))->route;
    Checked(request, [_ANERequest class]);
    RaiseOrHang("exception-evaluate", "hang-evaluate", route);
    if (Fault("no-without-error", route)) return false;
    Loaded *program = ProgramOf(model);
    if (!program) return FailInference(error, 0xe);
    Binding binding;
    if (!Bind(request, program, &binding, error)) return false;
    if (!request->handler) {
        if (request->events) Die("a request has shared events but no completion handler");
        return Run(program, &binding, error);
    }
    if (!Fault("handler-after-no", route)) return Enqueue(program, request, &binding);
    StartThread(ReportFailure, Block_copy(request->handler));
    return FailInference(error, 0x16);
}
