// All that Python sees of the kernels. cffi reads this file as it stands, so its only directives define numbers.
// C code gets it through pool.h, which exports its functions.

#define BLOCK 32
#define CACHE_LINE 64

// From setup.py. It lets library.py refuse a build of other sources, whose structures may differ.
uint32_t source_checksum(void);

typedef struct Pool Pool;

Pool *pool_new(int num_threads);
void pool_free(Pool *pool);

typedef enum { FLOAT32, FLOAT16, BFLOAT16 } Format;

// matrix.h describes the layout of its data.
typedef struct {
    uint8_t *data;  // zeros before it is packed
    int32_t num_outputs, num_inputs, bits;  // the last is 4, 8, 16 or 32
    int32_t gated;  // if so, each output has two rows: its gate in a panel's first half, and its value in the second
    Format format;  // from 16 bits on, that of the weights, which are held as they come
} Matrix;

size_t matrix_bytes(const Matrix *matrix);

// The scratch memory that one row takes once it is prepared for a product with this matrix.
size_t prepared_row_bytes(const Matrix *matrix);

// Packs [count][num_inputs] weights and their biases as the rows from `first` on. Each row's results, bias included,
// will be multiplied by its scale. In a gated matrix all the gates' rows come first.
void matrix_pack(Pool *pool, const Matrix *matrix, int first, int count, const void *weights, Format format,
                 const float *biases, const float *scales);

// What becomes of a result. An activation of a gated matrix applies to the gate, which then multiplies the value.
typedef enum { STORE, ADD, SILU, GELU, GELU_TANH } Epilogue;

typedef struct {
    const float *weight, *bias;  // with a bias it is a layer norm, else an RMS norm
} Norm;

// Rows of floats. A whole buffer has all rows of a step, and the caller gives it its data. Any other has the slice that
// is being computed, and `scratch_new` does.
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
    Norm query_norm, key_norm;  // without weights if the model has none
    size_t first_byte;          // of the layer's pages in a KV block
} Heads;

// One KV head's keys and values in one block, at 16 or 8 bits. cache.h describes them.
size_t kv_page_bytes(int head_dim, int bits);

typedef enum { NORMALIZE, MULTIPLY, ATTEND, ATTEND_TILE } Kind;

// MULTIPLY applies the norm if it has weights, `up` and the activation if there is an `up`, and then the matrix.
typedef struct {
    Kind kind;
    Value source, target;
    Norm norm;
    float epsilon;  // also for the heads' norms
    int32_t first_column, num_columns;  // those that NORMALIZE takes as one. It leaves the others alone
    const Matrix *up, *matrix;
    Epilogue activation, epilogue;
    Heads heads;
} Operation;

typedef struct {
    int32_t num_operations, num_buffers, num_blocks;
    const Operation *operations;
    Buffer *buffers;
    uint8_t *cache;
    int32_t cache_bits;
    size_t block_bytes;  // 0 if no operation is an ATTEND
} Program;

// The fields are those of backends/base.py's Batch. A program without a cache needs no chunks and no arrays.
typedef struct {
    int32_t num_rows, num_chunks, num_block_ids;
    int32_t is_followed;  // by another call at once, so that the threads need not sleep in between
    const float *cos, *sin;
    const int32_t *num_past, *row_starts, *block_ids, *block_starts;
    const uint8_t *is_wanted;  // for each row, or NULL for all. The others may stop after the last attention
} Step;

typedef struct Scratch Scratch;

// For steps of any size, with this program and this pool. NULL if memory ran out.
Scratch *scratch_new(const Pool *pool, Program *program);
void scratch_free(Scratch *scratch);

// Gives 0, and changes nothing, if the step names a row or a block that does not exist, and -1 if memory ran out.
int program_run(Pool *pool, const Program *program, Scratch *scratch, const Step *step);
