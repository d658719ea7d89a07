// All that Python sees of the kernels. cffi reads this file as it stands, so its only directives define numbers.
// C code gets it through pool.h, which exports its functions.

#define BLOCK 32
#define CACHE_LINE 64
#define GROUP 64  // columns that are prepared and multiplied together

// From setup.py. It lets library.py refuse a build of other sources, whose structures may differ.
uint32_t source_checksum(void);

typedef struct Pool Pool;

Pool *pool_new(int num_threads);
void pool_free(Pool *pool);

typedef enum { FLOAT32, FLOAT16, BFLOAT16, FLOAT8 } Format;

// What a weight of 4 or 8 bits stands for: our own rounding after a rotation, or what a checkpoint has stored.
typedef enum { ROTATED, INTEGER, MINIFLOAT } Code;

// matrix.h describes the layout of its data.
typedef struct {
    uint8_t *data;  // zeros before it is packed
    int32_t num_outputs, num_inputs, bits;  // the last is 4, 8, 16 or 32
    int32_t gated;  // if so, each output has two rows: its gate in a panel's first half, and its value in the second
    int32_t is_expert;
    Format format;  // from 16 bits on that of the weights, and below that of their scales. Both are held as they come
    Code code;      // from 16 bits on it stays at the first
    int32_t scale_width;  // so many columns share a scale: a multiple of 16, or at 8 bits of 32. 0 if there are none
    int32_t has_zeros;
    int32_t is_reordered, num_gaps;  // if so, its columns are the inputs in another order, among so many zeros
    int32_t has_input_scales;
} Matrix;

size_t matrix_bytes(const Matrix *matrix);

// The scratch memory that one row takes once it is prepared for a product with this matrix.
size_t prepared_row_bytes(const Matrix *matrix);

// For a matrix that `has_input_scales`, before it is packed: each column is multiplied by its scale before it is
// rounded, and its input divided.
void matrix_scale_columns(const Matrix *matrix, const float *scales);

// Packs [count][num_inputs] weights and their biases as the rows from `first` on. Each row's results, bias included,
// will be multiplied by its scale. In a gated matrix all the gates' rows come first.
void matrix_pack(Pool *pool, const Matrix *matrix, int first, int count, const void *weights, Format format,
                 const float *biases, const float *scales);

// Rows as a checkpoint has quantised them.
typedef struct {
    const uint8_t *codes;  // [count][num_inputs]
    const void *scales;    // [count][num_scales], in the matrix's format
    const uint8_t *zeros;  // the same, if the matrix has them
    int32_t num_scales;
    const int32_t *order;  // if the matrix is reordered: for each of its columns an input, or -1
} Quantised;

// Like `matrix_pack`, but a row's factor leaves its bias alone.
void matrix_pack_quantised(Pool *pool, const Matrix *matrix, int first, int count, const Quantised *rows,
                           const float *biases, const float *factors);

// What an adapter adds to one module's results: b (a x). low_rank.c describes the layout of its data.
typedef struct {
    uint8_t *data;  // zeros before it is packed
    int32_t rank, num_inputs, first_output, num_outputs;  // the last two say where among its matrix's
    int32_t is_value;                                     // of a gated matrix, and not its gate
    Format a_format, b_format;
} Term;

size_t term_bytes(const Term *term);

// Packs a [rank][num_inputs] and b [num_outputs][rank], which are in the term's formats.
void term_pack(const Term *term, const void *a, const void *b);

// One adapter's terms for the modules of one matrix.
typedef struct {
    const Term *terms;
    int32_t num_terms;
} LowRank;

// What becomes of a result. An activation of a gated matrix applies to the gate, which then multiplies the value.
typedef enum { STORE, ADD, SILU, GELU, GELU_TANH, SIGMOID } Epilogue;

typedef struct {
    const float *weight, *bias;  // with a bias it is a layer norm, else an RMS norm
} Norm;

// Rows of floats. A whole buffer has all rows of a step, and the caller gives it its data. Any other has the slice that
// is being computed, and `program_run` does.
typedef struct {
    float *data;
    int32_t width, is_whole;
} Buffer;

// A buffer's rows at one moment. They are no wider than the buffer, and lie without gaps.
typedef struct {
    const Buffer *buffer;
    int32_t width;
} Value;

typedef struct {
    int32_t num_heads, num_kv_heads, head_dim;
    Norm query_norm, key_norm, value_norm;  // without weights if the model has none
    float score_scale;
    int32_t first_angle, num_angles;  // its columns of the step's cosines and sines
    int32_t window;                   // 0 for none. In a tile, any other keeps a row's sight within its chunk
    int32_t is_two_way;               // whether the step's `visible_ends` apply
    int32_t only_reads;               // if so there are only queries, and an earlier layer has filled the pages
    size_t first_byte;                // of the layer's pages in a KV block
} Heads;

// One KV head's keys and values in one block, at 16 or 8 bits. cache.h describes them.
size_t kv_page_bytes(int head_dim, int bits);

typedef struct {
    int32_t count, num_active, renormalises;
    const float *scales;  // a further factor for each expert, or NULL
} Mixture;

// The fields are those of a DeltaNet. delta.c describes its state.
typedef struct {
    int32_t num_key_heads, num_value_heads, key_dim, value_dim, conv_width;
    const float *conv;                        // [conv_width][channels]
    const float *decay_rates, *decay_biases;  // the first is exp(decay_log)
    size_t first_byte;                        // of the layer's part of a state
} Recurrence;

typedef enum {
    // These take each row by itself. Each writes the target's columns, and leaves its others alone.
    NORMALIZE,  // the source's same columns, as one
    CLAMP,      // the source's same columns, between `low` and `high`
    SCALE,      // source * factor
    CAP,        // factor * tanh(source / factor)
    SUM,        // source + other
    GATE,       // source * activation(other), which has as many columns or one
    SIDE,       // the step's side rows, from `first_side_column` on
    MULTIPLY,   // the norm if it has weights, `up` and the activation if there is an `up`, and then the matrix

    MIX,  // `up` and `matrix` are arrays of the experts' matrices, and `other` has their scores
    ATTEND,
    ATTEND_TILE,
    RECUR,  // `norm` is that of a head's result
} Kind;

typedef struct {
    Kind kind;
    Value source, other, target;
    Norm norm;
    float epsilon;  // also for the heads' norms
    float factor, low, high;
    int32_t first_column, num_columns, first_side_column;
    const Matrix *up, *matrix;
    const LowRank *up_low_ranks, *low_ranks;  // in a MULTIPLY, each adapter's for those two, or NULL
    const Matrix *gates;                      // in a MIX, if they cannot be in one matrix with the rest of `up`
    Epilogue activation, epilogue;
    Heads heads;
    Mixture mixture;
    Recurrence recurrence;
} Operation;

// What a program keeps of its sequences lies in three arrays of equal units, in the order of planning/pools.py.
typedef enum { BLOCKS, WINDOW_BLOCKS, STATES, NUM_STORES } StoreName;

typedef struct {
    uint8_t *data;
    size_t unit_bytes;  // 0 if no operation uses it
    int32_t num_units;
} Store;

typedef struct {
    int32_t num_operations, num_buffers, num_adapters, cache_bits;
    const Operation *operations;
    Buffer *buffers;
    Store stores[NUM_STORES];

    // In the operations from `first_of_tail` on, no row affects another or a store, so only the wanted rows take them.
    int32_t first_of_tail, num_carried;
    const Value *carried;  // those that the tail takes over
    Value result;
} Program;

// The fields are those of backends/base.py's Batch. An array that no operation reads is NULL.
typedef struct {
    int32_t num_rows, num_chunks, num_block_ids, rope_width, side_width;
    int32_t is_followed;  // by another call at once, so that the threads need not sleep in between
    const float *cos, *sin, *side;
    const int32_t *row_starts, *num_past, *block_starts, *block_ids, *window_block_ids, *visible_ends;
    const int32_t *states_in, *states_out, *num_lasting;
    const int32_t *adapters;   // for each row, its adapter or -1. NULL if no row has one
    const uint8_t *is_wanted;  // for each row, or NULL for all
} Step;

// Zeros at first. `program_run` fits it to each step.
typedef struct {
    void *data;
    size_t num_bytes;
} Scratch;

void scratch_free(Scratch *scratch);

// Gives 0 if the step names a row, a block, a state or an adapter that does not exist, and -1 if memory ran out.
// Neither changes a store.
int program_run(Pool *pool, const Program *program, Scratch *scratch, const Step *step);
