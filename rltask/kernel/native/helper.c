#define _POSIX_C_SOURCE 200809L
#include "helper.h"

#if (defined(__unix__) || defined(__APPLE__)) && !defined(__STDC_NO_ATOMICS__)
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

/* About as long as one part takes. Sleeping would take longer than that to wake from. */
#define SPINS 100000

typedef struct { Chore chore; void *work; int64_t parts; _Atomic int64_t next; } Job;

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t offered, finished;
    Job *job; /* On offer, and not taken yet. */
    int is_running, is_booked;
    atomic_int is_busy;
} helper;

static void take_parts(Job *job) {
    for (int64_t part; (part = atomic_fetch_add(&job->next, 1)) < job->parts;)
        job->chore(job->work, part);
}

static void *help(void *unused) {
    pthread_mutex_lock(&helper.mutex);
    for (;;) {
        while (!helper.job) pthread_cond_wait(&helper.offered, &helper.mutex);
        Job *job = helper.job;
        helper.job = NULL;
        helper.is_busy = 1;
        pthread_mutex_unlock(&helper.mutex);
        take_parts(job);
        helper.is_busy = 0;
        pthread_mutex_lock(&helper.mutex);
        pthread_cond_signal(&helper.finished);
    }
    return unused;
}

/* Also runs in a forked child, which has no helper and may have found the mutex held. */
static void forget(void) {
    pthread_mutex_init(&helper.mutex, NULL);
    pthread_cond_init(&helper.offered, NULL);
    pthread_cond_init(&helper.finished, NULL);
    helper.job = NULL;
    helper.is_busy = helper.is_running = helper.is_booked = 0;
}

static void prepare(void) {
    forget();
    pthread_atfork(NULL, NULL, forget);
}

static int start(void) {
    sigset_t all, before; /* Signals are for Python's threads. */
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int has_started = pthread_create(&thread, NULL, help, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (has_started) pthread_detach(thread);
    return has_started;
}

void share(Chore chore, void *work, int64_t parts) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    Job job = {chore, work, parts, 0};
    pthread_once(&once, prepare);
    pthread_mutex_lock(&helper.mutex);
    if (!helper.is_running) helper.is_running = start();
    const int is_ours = helper.is_running && !helper.is_booked;
    if (is_ours) {
        helper.is_booked = 1;
        helper.job = &job;
    }
    pthread_mutex_unlock(&helper.mutex);
    if (is_ours) pthread_cond_signal(&helper.offered);
    take_parts(&job);
    if (!is_ours) return;
    for (int spin = 0; spin < SPINS && helper.is_busy; spin++) {}
    pthread_mutex_lock(&helper.mutex);
    helper.job = NULL;
    while (helper.is_busy) pthread_cond_wait(&helper.finished, &helper.mutex);
    helper.is_booked = 0;
    pthread_mutex_unlock(&helper.mutex);
}
#else
void share(Chore chore, void *work, int64_t parts) {
    for (int64_t part = 0; part < parts; part++) chore(work, part);
}
#endif
