// Rows are grouped by the experts that they choose, so that each expert is read once. All first products are then one
// job for the threads, and all second ones another. A row adds up its experts in the order of their numbers, so its
// result does not depend on the other rows.
#include "experts.h"

#include <math.h>
#include <string.h>

#include "product.h"

#define ROUTED_PER_TASK 16
#define TASKS_PER_THREAD 4  // in the second products, where a longer task reads longer runs of each expert

typedef struct {
    int expert;
    float weight;
} Choice;

typedef struct {
    int row;
    float weight;
} Member;

// Up to MAX_ROWS rows that have chosen the same expert.
typedef struct {
    int expert, first_member, size;
} Team;

// A team's rows, prepared for its gates or its `up`. Each thread has its own, which serve its next tasks too.
typedef struct {
    const Team *team;
    _Alignas(CACHE_LINE) uint8_t rows[];
} Gathered;

typedef struct {
    const Pool *pool;
    const Operands *job;
    const Matrix *following;
    Choice *choices;  // [rows][active]
    Member *members;  // by expert, and then by row
    Team *teams;
    int *places;  // for each expert, where its next member goes
    uint8_t *prepared, *inner, *gathered;
    float *unordered;       // [members][inputs of the second products], if those are reordered
    size_t gathered_bytes;  // of one thread and matrix
    int num_teams, num_column_tasks;
} Work;

// Of equal scores the first wins. Whatever they are, the chosen experts exist and differ.
static void choose(Choice *best, const float *scores, const Mixture *mixture) {
    int last = mixture->num_active - 1;
    for (int expert = 0; expert < mixture->count; expert++) {
        if (expert > last && !(scores[expert] > best[last].weight)) continue;
        int place = smaller(expert, last);
        for (; place && scores[expert] > best[place - 1].weight; place--) best[place] = best[place - 1];
        best[place] = (Choice){expert, scores[expert]};
    }
    float peak = best[0].weight, sum = 0;
    for (int i = 0; i <= last; i++) best[i].weight = expf(best[i].weight - peak);
    if (mixture->renormalises) for (int i = 0; i <= last; i++) sum += best[i].weight;
    else for (int expert = 0; expert < mixture->count; expert++) sum += expf(scores[expert] - peak);
    for (int i = 0; i <= last; i++) best[i].weight *= (mixture->scales ? mixture->scales[best[i].expert] : 1) / sum;
}

static void route_rows(const void *argument, int index, int next, int thread) {
    const Work *work = argument;
    const Mixture *mixture = &work->job->op->mixture;
    size_t end = smaller((index + 1) * ROUTED_PER_TASK, work->job->num_rows);
    for (size_t row = index * ROUTED_PER_TASK; row < end; row++)
        choose(work->choices + row * mixture->num_active, work->job->other + row * mixture->count, mixture);
}

static void form_teams(Work *work) {
    const Mixture *mixture = &work->job->op->mixture;
    int num_choices = work->job->num_rows * mixture->num_active, *places = work->places;
    memset(places, 0, mixture->count * sizeof *places);
    for (int i = 0; i < num_choices; i++) places[work->choices[i].expert]++;
    for (int expert = 0, first = 0; expert < mixture->count; expert++) {
        int left = places[expert];
        places[expert] = first;
        for (int size; left; left -= size, first += size) {
            size = even_part(left, MAX_ROWS);
            work->teams[work->num_teams++] = (Team){expert, first, size};
        }
    }
    for (int i = 0; i < num_choices; i++)
        work->members[places[work->choices[i].expert]++] = (Member){i / mixture->num_active, work->choices[i].weight};
}

static Gathered *gathered_by(const Work *work, int thread, int is_gate) {
    return (Gathered *)(work->gathered + (2 * thread + is_gate) * work->gathered_bytes);
}

// Whether rows are prepared once, for all experts.
static int shares_rows(const Operation *op) { return !op->gates && !has_own_inputs(op->up); }

static const void *rows_of(const Work *work, const Team *team, int thread, int is_gate) {
    const Operands *job = work->job;
    if (team->size == job->num_rows && shares_rows(job->op)) return work->prepared;
    Gathered *gathered = gathered_by(work, thread, is_gate);
    if (gathered->team == team) return gathered->rows;
    gathered->team = team;
    const Matrix *matrix = (is_gate ? job->op->gates : job->op->up) + team->expert;
    const Member *members = work->members + team->first_member;
    size_t size = prepared_group_bytes(arithmetic_of(matrix)), num_rows = job->num_rows, width = matrix->num_inputs;
    uint8_t *to = gathered->rows;
    if (!shares_rows(job->op)) {
        for (int i = 0; i < team->size; i++)
            prepare_row(to, matrix, job->source + members[i].row * width, i, team->size, (Norm){0}, 0);
        return to;
    }
    for (int group = 0; group < num_groups(matrix); group++)
        for (int i = 0; i < team->size; i++, to += size)
            memcpy(to, work->prepared + (group * num_rows + members[i].row) * size, size);
    return gathered->rows;
}

static uint8_t *inner_of(const Work *work, const Team *team) {
    return work->inner + team->first_member * prepared_row_bytes(work->job->op->matrix);
}

static Panel first_of_column_task(const Work *work, const Team *team, int task) {
    const Matrix *down = work->job->op->matrix + team->expert;
    return (Panel){down, task * num_panels(down) / work->num_column_tasks};
}

static int groups_per_team(const Operation *op) { return divide_up(op->up->num_outputs, GROUP); }

static float *unordered_of(const Work *work, const Team *team, int member) {
    return work->unordered + (size_t)(team->first_member + member) * groups_per_team(work->job->op) * GROUP;
}

// A task is one group of one team's activations.
static void activate_group(const void *argument, int index, int next, int thread) {
    const Work *work = argument;
    const Operation *op = work->job->op;
    int per_team = groups_per_team(op), group = index % per_team;
    const Team *team = &work->teams[index / per_team];
    const Matrix *up = op->up + team->expert, *down = op->matrix + team->expert;
    const Matrix *firsts = op->gates ? op->gates : op->up;
    Panel coming =
        next < 0 ? first_of_column_task(work, work->teams, pool_share_start(work->pool, thread, work->num_column_tasks))
                 : (Panel){firsts + work->teams[next / per_team].expert, next % per_team * panels_per_group(firsts)};
    _Alignas(CACHE_LINE) float outputs[MAX_ROWS * GROUP], gates[MAX_ROWS * GROUP];
    if (op->gates)
        multiply_one_group(gates, rows_of(work, team, thread, 1), team->size, op->gates + team->expert, group,
                           op->activation, (Panel){up, group * panels_per_group(up)});
    Epilogue activation = op->gates ? STORE : op->activation;
    multiply_one_group(outputs, rows_of(work, team, thread, 0), team->size, up, group, activation, coming);
    int count = smaller(up->num_outputs - group * GROUP, GROUP);
    for (int i = 0; op->gates && i < team->size; i++)
        for (int column = 0; column < count; column++) outputs[i * GROUP + column] *= gates[i * GROUP + column];
    if (!down->is_reordered) prepare_group(inner_of(work, team), down, group, outputs, team->size);
    else for (int i = 0; i < team->size; i++)
        memcpy(unordered_of(work, team, i) + group * GROUP, outputs + i * GROUP, count * sizeof *outputs);
}

static void reorder_team(const void *argument, int index, int next, int thread) {
    const Work *work = argument;
    const Team *team = &work->teams[index];
    const Matrix *down = work->job->op->matrix + team->expert;
    for (int i = 0; i < team->size; i++)
        prepare_row(inner_of(work, team), down, unordered_of(work, team, i), i, team->size, (Norm){0}, 0);
}

static void add_panel(const Work *work, const Team *team, Panel panel, Panel coming) {
    _Alignas(CACHE_LINE) float results[MAX_ROWS][PANEL];
    size_t width = panel.matrix->num_outputs;
    const Member *members = work->members + team->first_member;
    float *columns = work->job->target + panel.index * PANEL;
    for (int i = 0; i < team->size; i++)
        for (int column = 0; column < PANEL; column += LANES) prefetch(columns + members[i].row * width + column);
    multiply_one_panel(results, inner_of(work, team), team->size, panel, coming);
    for (int i = 0; i < team->size; i++) {
        UNROLLED for (int column = 0; column < PANEL; column += LANES) {
            float *to = columns + members[i].row * width + column;
            int count = (int)width - panel.index * PANEL - column;
            Floats sums = multiply_add(load(results[i] + column), splat(members[i].weight), load_some(to, count));
            store_some(to, sums, count);
        }
    }
}

// A task is some columns of all rows' results.
static void add_columns(const void *argument, int index, int next, int thread) {
    const Work *work = argument;
    const Operands *job = work->job;
    const Team *teams = work->teams, *end_of_teams = teams + work->num_teams;
    int first = first_of_column_task(work, teams, index).index;
    int end = first_of_column_task(work, teams, index + 1).index;
    int width = job->op->target.width, num_columns = smaller(end * PANEL, width) - first * PANEL;
    for (size_t row = 0; job->op->epilogue == STORE && row < (size_t)job->num_rows; row++)
        memset(job->target + row * width + first * PANEL, 0, num_columns * sizeof(float));
    Panel after = next < 0 ? first_panel(work->pool, work->following, thread) : first_of_column_task(work, teams, next);
    for (const Team *team = teams; team < end_of_teams; team++) {
        Panel then = team + 1 < end_of_teams ? first_of_column_task(work, team + 1, index) : after;
        for (Panel panel = first_of_column_task(work, team, index); panel.index < end; panel.index++)
            add_panel(work, team, panel, panel.index + 1 < end ? (Panel){panel.matrix, panel.index + 1} : then);
    }
}

static Work lay_out(const Pool *pool, const Operation *op, size_t num_rows, uintptr_t *scratch) {
    size_t num_choices = num_rows * op->mixture.num_active;
    Work work = {pool, .num_column_tasks = smaller(num_panels(op->matrix), TASKS_PER_THREAD * pool_size(pool))};
    work.choices = take(scratch, num_choices * sizeof(Choice));
    work.members = take(scratch, num_choices * sizeof(Member));
    work.teams = take(scratch, num_choices * sizeof(Team));
    work.places = take(scratch, op->mixture.count * sizeof(int));
    work.prepared = take(scratch, num_rows * prepared_row_bytes(op->up));
    work.inner = take(scratch, num_choices * prepared_row_bytes(op->matrix));
    size_t num_unordered = op->matrix->is_reordered ? num_choices : 0;
    work.unordered = take(scratch, num_unordered * groups_per_team(op) * GROUP * sizeof(float));
    int row_bytes = larger(prepared_row_bytes(op->up), op->gates ? prepared_row_bytes(op->gates) : 0);
    work.gathered_bytes = sizeof(Gathered) + round_up(MAX_ROWS * row_bytes, CACHE_LINE);
    work.gathered = take(scratch, 2 * pool_size(pool) * work.gathered_bytes);
    return work;
}

size_t mixture_scratch_bytes(const Pool *pool, const Operation *op, int num_rows) {
    uintptr_t size = 0;
    lay_out(pool, op, num_rows, &size);
    return size;
}

void mix_experts(Pool *pool, const Operands *job, const Matrix *following, void *scratch) {
    const Operation *op = job->op;
    uintptr_t rest = (uintptr_t)scratch;
    Work work = lay_out(pool, op, job->num_rows, &rest);
    work.job = job, work.following = following;
    pool_run(pool, route_rows, &work, divide_up(job->num_rows, ROUTED_PER_TASK));
    form_teams(&work);
    if (shares_rows(op)) prepare_rows(pool, work.prepared, op->up, job->source, job->num_rows, (Norm){0}, 0);
    for (int i = 0; i < 2 * pool_size(pool); i++) gathered_by(&work, i / 2, i % 2)->team = NULL;
    pool_run(pool, activate_group, &work, work.num_teams * groups_per_team(op));
    if (op->matrix->is_reordered) pool_run(pool, reorder_team, &work, work.num_teams);
    pool_run(pool, add_columns, &work, work.num_column_tasks);
}
