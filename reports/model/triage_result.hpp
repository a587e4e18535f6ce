#pragma once

#include "harness/support/fields.hpp"

// What `isograd triage` adds to its case's result.
namespace isograd {

/// Of a device or a link, from the best to the worst.
enum class Health { Untested, Sound, Doubtful, Slow, Corrupt, Dead };
NLOHMANN_JSON_SERIALIZE_ENUM(Health, {{Health::Untested, "untested"},
                                      {Health::Sound, "sound"},
                                      {Health::Doubtful, "doubtful"},
                                      {Health::Slow, "slow"},
                                      {Health::Corrupt, "corrupt"},
                                      {Health::Dead, "dead"}})

struct TriagedDevice {
  int rank = 0;
  std::string host;  ///< As the launcher knows it.
  std::string device;
  std::string kind;  ///< Equal for devices that are compared.
  Health health = Health::Untested;
  std::optional<std::string> digest = {};
  // Of its quickest step.
  std::optional<double> step_seconds = {};
  std::optional<double> cpu_seconds = {};

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(rank, host, device, kind, health, digest, step_seconds, cpu_seconds);
  }
};

struct TriagedLink {
  int from = 0;
  int to = 0;
  Health health = Health::Untested;
  std::optional<double> bytes_per_second = {};

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(from, to, health, bytes_per_second); }
};

struct TriageResult {
  std::vector<TriagedDevice> devices;
  std::vector<TriagedLink> links;
  int rounds = 0;  ///< Of pairs.
  Strings exclude;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(devices, links, rounds, exclude); }
};

}  // namespace isograd
