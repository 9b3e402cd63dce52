/* The library's entry points: runs a list of jobs, each shared among a team of threads. There is no global state. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "blocks.h"

#define MOST_THREADS 64
#define PHASES 2
#define SPINS_BEFORE_YIELDING 20000

typedef struct {
    const Word *jobs;
    Word job_count;
    char *scratch;
    Word parts; /* of each phase */
    _Atomic Word taken, done;
} Team;

#define JOB(index) ((const Job *)AT(team->jobs[index]))
/* How far to look for the weights that come next. */
#define MOST_JOBS_AHEAD 4

static const Job *next_convolution(const Team *team, Word index) {
    for (Word next = index + 1; next < MIN(team->job_count, index + MOST_JOBS_AHEAD); next++)
        if (JOB(next)->kind == CONVOLUTION) return JOB(next);
    return NULL;
}

static void run_convolution(const Team *team, Word index, Share share) {
#ifdef __x86_64__
    if (JOB(index)->path == AMX) {
        convolve_on_tiles(JOB(index), team->scratch, share, next_convolution(team, index));
        return;
    }
#endif
    convolve(JOB(index), team->scratch, share, next_convolution(team, index));
}

static void run_part(const Team *team, Word phase, Share share) {
    const Job *job = JOB(phase / PHASES);
    if (phase % PHASES == 0) {
        if (job->kind == CONVOLUTION) stage_input(job, team->scratch, share);
        return;
    }
    switch (job->kind) {
    case CONVOLUTION: run_convolution(team, phase / PHASES, share); break;
    case POINTWISE: pointwise(job, share); break;
    case POOLING: pool(job, share); break;
    default: normalize(job, share);
    }
}

/* A part is taken only once the phases before it are done. So a thread that loses its core while it waits holds nobody
 * up, as it would at a barrier. Phases last microseconds, which is too short a time to sleep for. */
static void *work(void *argument) {
    Team *team = argument;
    int spins = 0;
    for (Word next; (next = team->taken) < team->job_count * PHASES * team->parts;) {
        Share share = {next % team->parts, team->parts};
        if (team->done >= next - share.index && atomic_compare_exchange_weak(&team->taken, &next, next + 1)) {
            run_part(team, next / team->parts, share);
            team->done++;
            spins = 0;
        } else if (++spins == SPINS_BEFORE_YIELDING) {
            sched_yield();
            spins = 0;
        }
    }
    return NULL;
}

EXPORT void dlakit_run(const Word *jobs, Word job_count, char *scratch, Word threads) {
    Team team = {.jobs = jobs, .job_count = job_count, .scratch = scratch, .parts = MAX(1, MIN(threads, MOST_THREADS))};
    pthread_t helpers[MOST_THREADS];
    int started = 0;
    while (started + 1 < team.parts && !pthread_create(&helpers[started], NULL, work, &team)) started++;
    work(&team);
    while (started) pthread_join(helpers[--started], NULL);
}

EXPORT int dlakit_layout(void) { return LAYOUT; }
