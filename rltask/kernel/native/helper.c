#define _POSIX_C_SOURCE 200809L
#include "helper.h"

#if (defined(__unix__) || defined(__APPLE__)) && !defined(__STDC_NO_ATOMICS__)
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

/* About as long as one part takes. Sleeping would take longer than that to wake from. */
#define SPINS 100000
/* The helper yields between looks, since it may share its core with the thread that it awaits. */
#define LOOKS 100

typedef struct { Chore chore; void *work; int64_t parts; _Atomic int64_t taken; } Job;

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t offered, finished;
    Job *job; /* On offer, and not taken yet. */
    int is_running, is_booked;
    atomic_int is_busy, is_roused;
    atomic_uint offers;
} helper;

static void take_parts(Job *job, int thread) {
    for (int64_t own = 0; atomic_fetch_add(&job->taken, 1) < job->parts; own++)
        job->chore(job->work, thread ? job->parts - 1 - own : own, thread);
}

static void *help(void *unused) {
    pthread_mutex_lock(&helper.mutex);
    for (int has_looked = 0;;) {
        Job *job = helper.job;
        if (!job && has_looked) {
            pthread_cond_wait(&helper.offered, &helper.mutex);
            has_looked = 0;
            continue;
        }
        const unsigned offers = helper.offers;
        helper.job = NULL;
        helper.is_busy = job != NULL;
        pthread_mutex_unlock(&helper.mutex);
        if (job) take_parts(job, 1);
        helper.is_busy = 0;
        if (job) {
            pthread_mutex_lock(&helper.mutex);
            pthread_cond_signal(&helper.finished);
            pthread_mutex_unlock(&helper.mutex);
        }
        for (int i = 0; i < LOOKS && helper.is_roused && helper.offers == offers; i++)
            sched_yield();
        has_looked = helper.offers == offers;
        pthread_mutex_lock(&helper.mutex);
    }
    return unused;
}

/* Also runs in a forked child, which has no helper and may have found the mutex held. */
static void forget(void) {
    pthread_mutex_init(&helper.mutex, NULL);
    pthread_cond_init(&helper.offered, NULL);
    pthread_cond_init(&helper.finished, NULL);
    helper.job = NULL;
    helper.is_busy = helper.is_roused = helper.is_running = helper.is_booked = 0;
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

/* Takes the mutex, and says whether there is a helper that no other thread has booked. */
static int is_free(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare);
    pthread_mutex_lock(&helper.mutex);
    if (!helper.is_running) helper.is_running = start();
    return helper.is_running && !helper.is_booked;
}

void rouse(void) {
    helper.is_roused = is_free();
    pthread_mutex_unlock(&helper.mutex);
    pthread_cond_signal(&helper.offered);
}

void rest(void) { atomic_store_explicit(&helper.is_roused, 0, memory_order_relaxed); }

void share(Chore chore, void *work, int64_t parts) {
    Job job = {chore, work, parts, 0};
    const int is_ours = is_free();
    if (is_ours) {
        helper.is_booked = 1;
        helper.job = &job;
    }
    pthread_mutex_unlock(&helper.mutex);
    if (is_ours) {
        helper.offers++;
        pthread_cond_signal(&helper.offered);
    }
    take_parts(&job, 0);
    if (!is_ours) return;
    for (int spin = 0; spin < SPINS && helper.is_busy; spin++) {}
    for (int spin = 0; pthread_mutex_trylock(&helper.mutex); spin++) /* It is held for a moment. */
        if (spin > LOOKS) sched_yield();
    helper.job = NULL;
    while (helper.is_busy) pthread_cond_wait(&helper.finished, &helper.mutex);
    helper.is_booked = 0;
    pthread_mutex_unlock(&helper.mutex);
}
#else
void rouse(void) {}
void rest(void) {}

void share(Chore chore, void *work, int64_t parts) {
    for (int64_t part = 0; part < parts; part++) chore(work, part, 0);
}
#endif
