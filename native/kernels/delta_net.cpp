// GATED_DELTA_NET, with one pass over the state for each token.
//
// Each row of a head's state is updated independently:
//     row = decay × row;  change = (value - row · key) × beta;  row += change × key;  output = row · query
// So a few rows go through all the tokens while they are in the L1 cache, and the loop that updates a row also computes its
// dot product with the next key.
#include <cmath>
#include <cstring>

#include "ggml-impl.h"
#include "kernels.h"
#include "simd.h"

namespace lb::kernels {
namespace {

constexpr int rows_at_once = 4; // two dot products for each of them fill one vector
constexpr int item_rows    = 32;

class recurrence {
  public:
    explicit recurrence(const ggml_tensor * op) :
        op(op), q(op->src[0]), k(op->src[1]), v(op->src[2]), gate(op->src[3]), beta(op->src[4]), state(op->src[5]),
        size(v->ne[0]), heads(v->ne[1]), tokens(v->ne[2]), sequences(v->ne[3]), snapshots(ggml_get_op_params_i32(op, 0)) {}

    void run(const ggml_compute_params & thread) const {
        start_items(thread);
        const int64_t blocks = divide_up(size, item_rows);
        for (int64_t item = thread.ith; item < sequences * heads * blocks; item = next_item(thread)) {
            const int64_t first_row = item % blocks * item_rows;
            advance(item / blocks / heads, item / blocks % heads, first_row, std::min<int64_t>(item_rows, size - first_row));
        }
    }

  private:
    const ggml_tensor *op, *q, *k, *v, *gate, *beta, *state;
    const int64_t      size, heads, tokens, sequences, snapshots;

    // Queries and keys may have fewer heads and sequences than the values.
    const float * vector_of(const ggml_tensor * tensor, int64_t sequence, int64_t head, int64_t token) const {
        return row_of<float>(tensor, head % tensor->ne[1], token, sequence / (sequences / tensor->ne[3]));
    }

    void advance(int64_t sequence, int64_t head, int64_t first_row, int64_t n_rows) const {
        // The result holds the outputs, then the last state, and then the states of the tokens before.
        const int64_t offset  = ((sequence * heads + head) * size + first_row) * size;
        float * const outputs = static_cast<float *>(op->data);
        float * const latest  = outputs + size * heads * tokens * sequences + offset;
        const float * from    = static_cast<const float *>(state->data) + offset;

        float key_products[item_rows];
        for (int64_t row = 0; row < n_rows; row += rows_at_once) {
            multiply(from + row * size, vector_of(k, sequence, head, 0), key_products + row);
        }
        for (int64_t token = 0; token < tokens; token++, from = latest) {
            const float *query = vector_of(q, sequence, head, token), *key = vector_of(k, sequence, head, token);
            const float * next_key = vector_of(k, sequence, head, std::min(token + 1, tokens - 1));
            const float * values   = row_of<float>(v, head, token, sequence) + first_row;
            const float   decay    = expf(*row_of<float>(gate, head, token, sequence));
            const float   strength = *row_of<float>(beta, head, token, sequence), scale = 1 / sqrtf(float(size));
            float *       output   = outputs + ((sequence * tokens + token) * heads + head) * size + first_row;
            for (int64_t row = 0; row < n_rows; row += rows_at_once) {
                const __m128 changes = (_mm_loadu_ps(values + row) - _mm_loadu_ps(key_products + row) * decay) * strength;
                const __m256 sums    = update(from + row * size, latest + row * size, decay, changes, key, query, next_key);
                _mm_storeu_ps(output + row, _mm256_castps256_ps128(sums) * scale);
                _mm_storeu_ps(key_products + row, _mm256_extractf128_ps(sums, 1));
            }
            if (const int64_t age = tokens - 1 - token; age > 0 && age < snapshots) {
                std::memcpy(latest + age * size * size * heads * sequences, latest, n_rows * size * sizeof(float));
            }
        }
    }

    LB_INLINE void multiply(const float * rows, const float * key, float * products) const {
        __m256 sums[lanes] = {};
        for (int64_t i = 0; i < size; i += lanes) {
            LB_UNROLL
            for (int row = 0; row < rows_at_once; row++) {
                sums[row] = _mm256_fmadd_ps(load_floats(rows + row * size + i), load_floats(key + i), sums[row]);
            }
        }
        _mm_storeu_ps(products, _mm256_castps256_ps128(sum_each(sums)));
    }

    // Returns the dot products of the updated rows with the query, followed by those with the next key.
    __attribute__((noinline)) __m256 update(const float * from, float * to, float decay, __m128 changes, const float * key, const float * query, const float * next_key) const {
        const int64_t width       = size;
        const __m256  decays      = _mm256_set1_ps(decay);
        const __m256  spread[]    = {_mm256_set1_ps(changes[0]), _mm256_set1_ps(changes[1]), _mm256_set1_ps(changes[2]), _mm256_set1_ps(changes[3])};
        __m256        sums[lanes] = {};
        for (int64_t i = 0; i < width; i += lanes) {
            const __m256 of_query = load_floats(query + i), of_next = load_floats(next_key + i);
            LB_UNROLL
            for (int row = 0; row < rows_at_once; row++) {
                const __m256 updated     = _mm256_fmadd_ps(load_floats(from + row * width + i), decays, spread[row] * load_floats(key + i));
                sums[row]                = _mm256_fmadd_ps(updated, of_query, sums[row]);
                sums[rows_at_once + row] = _mm256_fmadd_ps(updated, of_next, sums[rows_at_once + row]);
                _mm256_storeu_ps(to + row * width + i, updated);
            }
        }
        return sum_each(sums);
    }
};

struct delta_net_kernel : kernel {
    // ggml has checked the operands' types and layouts. A gate for each column, as Kimi has, is left to upstream.
    bool accepts(const ggml_tensor * op) const override {
        return op->op == GGML_OP_GATED_DELTA_NET && has_only(op, 6, {0}) && !ggml_is_empty(op->src[2]) && op->src[3]->ne[0] == 1 &&
               op->src[2]->ne[0] % lanes == 0 && op->src[0]->ne[0] == op->src[2]->ne[0] && op->src[1]->ne[0] == op->src[2]->ne[0];
    }

    bool compute_forward(ggml_compute_params * thread, ggml_tensor * op) override {
        recurrence(op).run(*thread);
        return true;
    }
};

} // namespace

kernel & delta_net() { return singleton<delta_net_kernel>(); }

} // namespace lb::kernels
