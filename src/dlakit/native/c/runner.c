/* The library's entry points: runs a list of jobs, each shared among a team of threads. There is no global state. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "blocks.h"

#define EXPORT __attribute__((visibility("default")))
#define MOST_THREADS 64

typedef struct {
    const Word *jobs;
    Word job_count;
    char *scratch;
    atomic_int size; /* 0 until every thread has been started */
    atomic_int joined, waiting, round;
} Team;

const Path *path_of(const Job *job) {
#ifdef __x86_64__
    if (job->path != PORTABLE) return job->path == AVX2 ? &avx2_path : &avx512_vnni_path;
#endif
    (void)job;
    return &portable_path;
}

/* Jobs last microseconds, too short a time to sleep for. Yielding keeps that fair when the cores are all busy. */
static void wait_for_all(Team *team) {
    if (team->size == 1) return;
    int round = team->round;
    if (++team->waiting == team->size) {
        team->waiting = 0;
        team->round++;
    }
    while (team->round == round) sched_yield();
}

static void *work(void *argument) {
    Team *team = argument;
    while (!team->size) sched_yield();
    Share share = {team->joined++, team->size};
    for (Word index = 0; index < team->job_count; index++) {
        const Job *job = (const Job *)AT(team->jobs[index]);
        switch (job->kind) {
        case CONVOLUTION:
            stage_input(job, team->scratch, share);
            wait_for_all(team);
            convolve(job, team->scratch, share);
            break;
        case POINTWISE: pointwise(job, share); break;
        case POOLING: pool(job, share); break;
        default: normalize(job, share);
        }
        wait_for_all(team);
    }
    return NULL;
}

EXPORT void dlakit_run(const Word *jobs, Word job_count, char *scratch, Word threads) {
    Team team = {.jobs = jobs, .job_count = job_count, .scratch = scratch};
    pthread_t helpers[MOST_THREADS];
    int started = 0;
    while (started + 1 < MIN(threads, MOST_THREADS) && !pthread_create(&helpers[started], NULL, work, &team)) started++;
    team.size = started + 1;
    work(&team);
    while (started) pthread_join(helpers[--started], NULL);
}

EXPORT int dlakit_supports(int path) {
#ifdef __x86_64__
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (path == AVX2) return avx2;
    if (path == AVX512_VNNI)
        return avx2 && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
#endif
    return path == PORTABLE;
}

EXPORT int dlakit_layout(void) { return LAYOUT; }
