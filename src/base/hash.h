// Bijective mixers, for counter-based randomness. Changing one changes every seeded sample.
#pragma once

#include <cstdint>

namespace waybill {

// The finalizer of SplitMix64.
constexpr uint64_t Mix64(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The finalizer of MurmurHash3.
constexpr uint32_t Mix32(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// The key of the `index`th stream under `key`.
constexpr uint64_t DeriveKey(uint64_t key, uint64_t index) {
  return Mix64(Mix64(key) + (index + 1) * 0x9e3779b97f4a7c15);
}

// Takes only 32-bit operations, so that it vectorises on every target.
constexpr uint32_t RandomWord(uint64_t key, uint32_t counter) {
  return Mix32(Mix32(counter ^ static_cast<uint32_t>(key)) + static_cast<uint32_t>(key >> 32));
}

}  // namespace waybill
