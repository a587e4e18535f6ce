#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace isograd {

/// SplitMix64's output function: a bijection whose results for consecutive inputs look independent.
constexpr uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31U);
}

/// Sixteen hex digits.
inline std::string hash_name(uint64_t hash) {
  std::string name(16, '0');
  for (size_t i = name.size(); i-- > 0; hash >>= 4U) name[i] = std::string_view("0123456789abcdef")[hash & 15U];
  return name;
}

/// FNV-1a. Unlike std::hash, it is the same on every machine.
constexpr uint64_t hash_text(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325ULL;
  for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3ULL;
  return hash;
}

/// Random numbers that are a function of (seed, name, index), made with integer arithmetic.
class RandomStream {
 public:
  RandomStream(uint64_t seed, std::string_view name) : key_(scramble(scramble(seed) ^ hash_text(name))) {}

  constexpr uint64_t bits(int64_t index) const {
    return scramble(key_ + (static_cast<uint64_t>(index) + 1) * 0x9e3779b97f4a7c15ULL);
  }
  constexpr int64_t below(int64_t index, int64_t bound) const {
    return static_cast<int64_t>(bits(index) % static_cast<uint64_t>(bound));
  }
  /// In [0, 1), with 24 bits.
  constexpr float uniform(int64_t index) const { return static_cast<float>(bits(index) >> 40U) * 0x1p-24F; }

 private:
  uint64_t key_;
};

}  // namespace isograd
