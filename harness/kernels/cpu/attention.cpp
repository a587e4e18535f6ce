// Attention for a *block* of queries at a time, against all the keys that they may see. A vector's lanes are the
// block's queries, so the softmax needs no sum across lanes, and one small product serves for all seven. Backward
// computes the probabilities again, and so needs nothing from forward.

#include <array>
#include <cmath>
#include <limits>

#include "harness/kernels/cpu/vectors.hpp"

namespace isograd::kernels::cpu {
namespace {

/// Zeroed floats that start on a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t floats) : lines_(round_up(floats, 16) / 16) {}

  float* data() { return lines_.front().values; }
  void clear() { std::ranges::fill(lines_, Line{}); }

 private:
  struct alignas(64) Line {
    float values[16];
  };

  std::vector<Line> lines_;
};

/// Any matrix of floats, which may be transposed.
struct Strided {
  const float* data;
  int64_t row_step;
  int64_t column_step;
};

template <class T, int Floats>
class Blocks {
 public:
  explicit Blocks(const Attention<T>& problem)
      : p_(problem),
        width_(round_up(p_.head_dim, block)),
        length_(round_up(p_.seq_len, block)),
        scale_(static_cast<float>(1 / std::sqrt(static_cast<double>(p_.head_dim)))) {}

  void forward(int64_t group, Matrix<T> output) {
    for_each_block(group, [&](const Place& place, int64_t keys) {
      find_probabilities(place, keys);
      mix(values_.data(), probabilities_.data(), keys);
      scatter_lanes(output, place, 1, Scatter::Set);
    });
  }

  void backward(Range groups, Matrix<T> gradient) {
    differentiate(groups, gradient, {p_.q, p_.k, p_.v}, Scatter::Set,
                  [&](const Place& place, int64_t keys, float* of_scores) {
                    find_probabilities(place, keys);
                    score(of_scores, values_.data(), gradient, place, keys);
                    softmax_backward(of_scores, keys);
                    return Range{0, keys};
                  });
  }

  void forward(const AttentionPart& part, int64_t group, Matrix<T> output) {
    for_each_block(group, [&](const Place& place, int64_t /*causal_keys*/) {
      const Range keys = visible_scores(part, place);
      if (keys.size() == 0) return;
      float* scores = probabilities_.data();
      const Lanes earlier = lanes_of(part.largest, place);
      Lanes largest = earlier;
      raise_to_largest(largest.data(), keys.size());
      Lanes sums{};
      sum_over_keys(sums.data(), keys.size(), [&, scale = scale_](int64_t i, int lane) {
        return scores[i] = exponential((scores[i] - largest[lane]) * scale);
      });
      mix(values_.data() + keys.begin * width_, scores, keys.size());
      for (int64_t lane = 0, head = place.feature / p_.head_dim; lane < place.tokens.size(); ++lane) {
        const int64_t token = place.tokens.begin + lane;
        const float kept = exponential((earlier[lane] - largest[lane]) * scale_);
        part.largest.row(token)[head] = largest[lane];
        part.sums.row(token)[head] = part.sums.row(token)[head] * kept + sums[lane];
        T* features = output.row(token) + place.feature;
#pragma omp simd
        for (int64_t i = 0; i < p_.head_dim; ++i) features[i] = features[i] * kept + lanes_.data()[i * block + lane];
      }
    });
  }

  void backward(const AttentionPart& part, Range groups, const AttentionPart::Backward& tensors) {
    differentiate(groups, tensors.gradient, {tensors.of_q, tensors.of_k, tensors.of_v}, Scatter::Add,
                  [&](const Place& place, int64_t /*causal_keys*/, float* of_scores) {
                    const Range keys = visible_scores(part, place);
                    if (keys.size() == 0) return keys;
                    const Lanes largest = lanes_of(part.largest, place);
                    const Lanes means = lanes_of(tensors.means, place);
                    Lanes factors = lanes_of(part.sums, place);
                    for (int64_t lane = 0; lane < place.tokens.size(); ++lane) factors[lane] = 1 / factors[lane];
                    score(of_scores, values_.data() + keys.begin * width_, tensors.gradient, place, keys.size());
                    for_each_score({0, keys.size()},
                                   [&, scores = probabilities_.data(), scale = scale_](int64_t i, int lane) {
                                     scores[i] = exponential((scores[i] - largest[lane]) * scale) * factors[lane];
                                     of_scores[i] = scores[i] * (of_scores[i] - means[lane]);
                                   });
                    return keys;
                  });
  }

 private:
  static constexpr int block = 2 * Floats;
  static constexpr float hidden = -std::numeric_limits<float>::infinity();
  /// A product keeps this many rows of sums in registers, of which AVX-512 has twice as many.
  static constexpr int tile = Floats == 16 ? 8 : 4;

  using Vector [[gnu::vector_size(Floats * sizeof(float)), gnu::may_alias]] = float;

  /// One head's features of some tokens.
  struct Place {
    Range tokens;
    int64_t feature;
  };

  using Lanes = std::array<float, block>;
  enum class Scatter { Set, Add };

  /// `find(place, causal keys, of_scores)` gives the keys that a block sees, and leaves their probabilities and the
  /// scores' gradients. `targets` take the gradients of q, k and v.
  template <class Find>
  void differentiate(Range groups, Matrix<T> gradient, const std::array<Matrix<T>, 3>& targets, Scatter how,
                     Find find) {
    Scratch of_scores(length_ * block);
    Scratch of_keys(length_ * width_);
    Scratch of_values(length_ * width_);
    Scratch rows(block * width_);
    // sums[key] += the sum over the block's queries of weights[key][query] × source[query]
    const auto spread = [&](Scratch& sums, Scratch& weights, Matrix<T> source, const Place& place, Range keys) {
      gather_rows(rows.data(), source, place);
      for (int64_t column = 0; column < width_; column += block) {
        multiply({sums.data() + keys.begin * width_ + column, width_}, {weights.data(), block, 1},
                 {rows.data() + column, width_}, keys.size(), place.tokens.size(), true);
      }
    };
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      of_keys.clear();
      of_values.clear();
      for_each_block(group, [&](const Place& place, int64_t causal_keys) {
        const Range keys = find(place, causal_keys, of_scores.data());
        if (keys.size() == 0) return;
        spread(of_values, probabilities_, gradient, place, keys);
        spread(of_keys, of_scores, p_.q, place, keys);
        mix(keys_.data() + keys.begin * width_, of_scores.data(), keys.size());
        scatter_lanes(targets[0], place, scale_, how);
      });
      scatter_rows(targets[1], place_of(group), of_keys.data(), scale_, how);
      scatter_rows(targets[2], place_of(group), of_values.data(), 1, how);
    }
  }

  /// A block's entries of a [tokens, heads] matrix, and zeros after them.
  Lanes lanes_of(Matrix<float> values, const Place& place) const {
    Lanes lanes{};
    for (int64_t lane = 0; lane < place.tokens.size(); ++lane)
      lanes[lane] = values.row(place.tokens.begin + lane)[place.feature / p_.head_dim];
    return lanes;
  }

  /// Scores the whole blocks of keys of which any query sees one, hides the rest of those, and returns their range.
  Range visible_scores(const AttentionPart& part, const Place& place) {
    std::array<int32_t, block> first{};
    std::array<int32_t, block> end{};
    Range some{length_, 0};
    Range all{0, length_};
    for (int64_t lane = 0; lane < place.tokens.size(); ++lane) {
      first[lane] = part.visible[2 * (place.tokens.begin + lane)];
      end[lane] = part.visible[2 * (place.tokens.begin + lane) + 1];
      all = all.overlap({first[lane], end[lane]});
      if (first[lane] < end[lane])
        some = {std::min<int64_t>(some.begin, first[lane]), std::max<int64_t>(some.end, end[lane])};
    }
    if (some.size() <= 0) return {};
    const Range keys{some.begin / block * block, round_up(some.end, block)};
    score(probabilities_.data(), keys_.data() + keys.begin * width_, p_.q, place, keys.size());
    for (auto key = static_cast<int32_t>(keys.begin); key < keys.end; ++key) {
      if (key >= all.begin && key < all.end) continue;
      float* row = probabilities_.data() + (key - keys.begin) * block;
#pragma omp simd
      for (int lane = 0; lane < block; ++lane)
        row[lane] = (key >= first[lane]) & (key < end[lane]) ? row[lane] : hidden;
    }
    return keys;
  }

  void raise_to_largest(float* largest, int64_t keys) {
    const float* scores = probabilities_.data();
    for_each_score({0, keys},
                   [&](int64_t i, int lane) { largest[lane] = scores[i] > largest[lane] ? scores[i] : largest[lane]; });
  }

  Place place_of(int64_t group) const {
    const int64_t first = group / p_.kv_heads * p_.seq_len;
    return {{first, first + p_.seq_len}, group % p_.kv_heads * p_.head_dim};
  }

  /// Calls `visit(the queries' place, the keys up to the block's end)`.
  template <class Visit>
  void for_each_block(int64_t group, Visit visit) {
    const Place shared = place_of(group);
    gather_rows(keys_.data(), p_.k, shared);
    gather_rows(values_.data(), p_.v, shared);
    const int64_t readers = p_.heads / p_.kv_heads;
    for (int64_t head = 0; head < readers; ++head) {
      for (int64_t keys = block; keys <= length_; keys += block) {
        const Range tokens{shared.tokens.begin + keys - block, shared.tokens.begin + keys};
        visit({tokens.overlap(shared.tokens), shared.feature * readers + head * p_.head_dim}, keys);
      }
    }
  }

  /// c = a · b, or c += a · b. `b` and `c` are a block wide, and `rows` is a multiple of the tile.
  static void multiply(Matrix<float> c, Strided a, Matrix<float> b, int64_t rows, int64_t depth, bool adds) {
    for (int64_t row = 0; row < rows; row += tile) {
      Vector sums[tile][2] = {};
      for (int64_t k = 0; k < depth; ++k) {
        // NOLINTNEXTLINE(modernize-use-auto): g++ 12 would deduce float, without the vector's size.
        const Vector* lanes = reinterpret_cast<const Vector*>(b.row(k));
#pragma GCC unroll 8
        for (int i = 0; i < tile; ++i) {
          const float factor = a.data[(row + i) * a.row_step + k * a.column_step];
          sums[i][0] += factor * lanes[0];
          sums[i][1] += factor * lanes[1];
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < tile; ++i) {
        // NOLINTNEXTLINE(modernize-use-auto): as above.
        Vector* lanes = reinterpret_cast<Vector*>(c.row(row + i));
        lanes[0] = adds ? lanes[0] + sums[i][0] : sums[i][0];
        lanes[1] = adds ? lanes[1] + sums[i][1] : sums[i][1];
      }
    }
  }

  /// scores[key][query] = table[key] · source[query]
  void score(float* scores, const float* table, Matrix<T> source, const Place& place, int64_t keys) {
    if (place.tokens.size() < block) lanes_.clear();
    for (int64_t lane = 0; lane < place.tokens.size(); ++lane) {
      const T* features = source.row(place.tokens.begin + lane) + place.feature;
      for (int64_t i = 0; i < p_.head_dim; ++i) lanes_.data()[i * block + lane] = widen(features[i]);
    }
    multiply({scores, block}, {table, width_, 1}, {lanes_.data(), block}, keys, p_.head_dim, false);
  }

  /// lanes[feature][query] = the sum over keys of table[key][feature] × weights[key][query]
  void mix(const float* table, float* weights, int64_t keys) {
    // Short runs stay in the cache, and round less than one long sum.
    constexpr int64_t run = 64;
    for (int64_t key = 0; key < keys; key += run) {
      multiply({lanes_.data(), block}, {table + key * width_, 1, width_}, {weights + key * block, block},
               round_up(p_.head_dim, tile), std::min(run, keys - key), key > 0);
    }
  }

  /// Calls `visit(index, lane)` for each score.
  template <class Visit>
  static void for_each_score(Range keys, Visit visit) {
    for (int64_t key = keys.begin; key < keys.end; ++key) {
#pragma omp simd
      for (int lane = 0; lane < block; ++lane) visit(key * block + lane, lane);
    }
  }

  /// Each query's sum of `term(index, lane)` over the keys, in two levels, which rounds less.
  template <class Term>
  static void sum_over_keys(float* sums, int64_t keys, Term term) {
    std::fill_n(sums, block, 0.0F);
    for (int64_t key = 0; key < keys; key += block) {
      float part[block] = {};
      for_each_score({key, key + block}, [&](int64_t i, int lane) { part[lane] += term(i, lane); });
      for (int lane = 0; lane < block; ++lane) sums[lane] += part[lane];
    }
  }

  void find_probabilities(const Place& place, int64_t keys) {
    float* scores = probabilities_.data();
    score(scores, keys_.data(), p_.q, place, keys);
    for (int key = 1; key < block; ++key) {
      float* row = scores + (keys - block + key) * block;
#pragma omp simd
      for (int lane = 0; lane < block; ++lane) row[lane] = lane < key ? hidden : row[lane];
    }
    float largest[block];
    std::fill_n(largest, block, hidden);
    raise_to_largest(largest, keys);
    float sums[block];
    sum_over_keys(sums, keys, [&, scale = scale_](int64_t i, int lane) {
      return scores[i] = exponential((scores[i] - largest[lane]) * scale);
    });
    for (float& sum : sums) sum = 1 / sum;
    for_each_score({0, keys}, [&](int64_t i, int lane) { scores[i] *= sums[lane]; });
  }

  void softmax_backward(float* gradient, int64_t keys) {
    const float* probabilities = probabilities_.data();
    float means[block];
    sum_over_keys(means, keys, [&](int64_t i, int /*lane*/) { return probabilities[i] * gradient[i]; });
    for_each_score({0, keys},
                   [&](int64_t i, int lane) { gradient[i] = probabilities[i] * (gradient[i] - means[lane]); });
  }

  void gather_rows(float* rows, Matrix<T> source, const Place& place) const {
    for (int64_t token = place.tokens.begin; token < place.tokens.end; ++token, rows += width_) {
      const T* features = source.row(token) + place.feature;
#pragma omp simd
      for (int64_t i = 0; i < p_.head_dim; ++i) rows[i] = widen(features[i]);
    }
  }

  void scatter_rows(Matrix<T> target, const Place& place, const float* rows, float factor, Scatter how) const {
    for (int64_t token = place.tokens.begin; token < place.tokens.end; ++token, rows += width_) {
      T* features = target.row(token) + place.feature;
#pragma omp simd
      for (int64_t i = 0; i < p_.head_dim; ++i)
        features[i] = narrow<T>(rows[i] * factor + (how == Scatter::Add ? widen(features[i]) : 0));
    }
  }

  void scatter_lanes(Matrix<T> target, const Place& place, float factor, Scatter how) {
    const float* lanes = lanes_.data();
    for (int64_t token = place.tokens.begin; token < place.tokens.end; ++token, ++lanes) {
      T* features = target.row(token) + place.feature;
#pragma omp simd
      for (int64_t i = 0; i < p_.head_dim; ++i)
        features[i] = narrow<T>(lanes[i * block] * factor + (how == Scatter::Add ? widen(features[i]) : 0));
    }
  }

  const Attention<T> p_;
  const int64_t width_;   ///< Of a head, padded with zeros.
  const int64_t length_;  ///< Of a sequence, likewise.
  const float scale_;
  Scratch keys_{length_ * width_};
  Scratch values_{length_ * width_};
  Scratch probabilities_{length_ * block};  ///< [key][query]
  Scratch lanes_{width_ * block};           ///< [feature][query]
};

}  // namespace

template <class T>
void Attention<T>::forward(Vectors vectors, Range groups, Matrix<T> output) const {
  with_vectors(vectors, [&](auto width) {
    Blocks<T, width> blocks(*this);
    for (int64_t group = groups.begin; group < groups.end; ++group) blocks.forward(group, output);
  });
}

template <class T>
void Attention<T>::backward(Vectors vectors, Range groups, Matrix<T> gradient) const {
  with_vectors(vectors, [&](auto width) { Blocks<T, width>(*this).backward(groups, gradient); });
}

void AttentionPart::forward(Vectors vectors, Range groups, Matrix<float> output) const {
  with_vectors(vectors, [&](auto width) {
    Blocks<float, width> blocks(inputs);
    for (int64_t group = groups.begin; group < groups.end; ++group) blocks.forward(*this, group, output);
  });
}

void AttentionPart::backward(Vectors vectors, Range groups, const Backward& tensors) const {
  with_vectors(vectors, [&](auto width) { Blocks<float, width>(inputs).backward(*this, groups, tensors); });
}

template struct Attention<float>;
template struct Attention<Bf16>;

}  // namespace isograd::kernels::cpu
