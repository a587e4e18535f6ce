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

}  // namespace isograd
