#include "plan_report.hpp"

#include "terminal.hpp"

namespace command {
namespace {

using so::format_bytes;
using so::detail::memory_items;

nlohmann::json as_json(const Candidate& candidate) {
  nlohmann::json all = {{"stage", candidate.policies.stage},
                        {"shard_size", candidate.shard_size},
                        {"precision", candidate.policies.precision_name()},
                        {"adam8bit", candidate.adam8bit},
                        {"gives_up", candidate.gives_up},
                        {"offload", to_string(candidate.policies.offload)},
                        {"device_bytes", candidate.memory.device_bytes()},
                        {"host_bytes", candidate.memory.host_bytes()},
                        {"disk_bytes", candidate.memory.disk_bytes()},
                        {"wire_bytes", candidate.traffic.wire()},
                        {"within_machine_bytes", candidate.traffic.within_machine},
                        {"between_machines_bytes", candidate.traffic.between_machines},
                        {"host_link_bytes", candidate.traffic.host_link},
                        {"notes", candidate.memory.notes}};
  for (const auto& [name, item] : memory_items) {
    all["device"][name] = candidate.memory.device.*item;
    all["host"][name] = candidate.memory.host.*item;
  }
  return all;
}

nlohmann::json as_json(const PlanReport& report) {
  nlohmann::json all = report.chosen ? as_json(*report.chosen) : nlohmann::json::object();
  all.update({{"parameters", report.parameters},
              {"frozen_parameters", report.frozen_parameters},
              {"units", report.units},
              {"ranks", report.ranks},
              {"accumulation_steps", report.accumulation_steps}});
  for (const Candidate& candidate : report.candidates) all["plans"].push_back(as_json(candidate));
  if (report.ranks_per_machine) all["ranks_per_machine"] = *report.ranks_per_machine;
  for (const Candidate& candidate : report.alternatives)
    all["alternatives"].push_back(as_json(candidate));
  for (const std::string& note : report.notes) all["notes"].push_back(note);
  return all;
}

std::string name_of(const Candidate& candidate, int ranks) {
  return fmt::format(
      "stage {}, offload {}{}", candidate.policies.stage, to_string(candidate.policies.offload),
      candidate.shard_size < ranks ? fmt::format(", shard size {}", candidate.shard_size) : "");
}

std::string numbers_of(const Candidate& candidate) {
  return fmt::format("{}{}", candidate.policies.precision_name(),
                     candidate.adam8bit ? " with adam8bit" : "");
}

void print_comparison(const PlanReport& report) {
  std::int64_t most = 0;
  std::size_t width = 25;
  for (const Candidate& candidate : report.candidates) {
    most = std::max(most, candidate.memory.device_bytes());
    width = std::max(width, name_of(candidate, report.ranks).size());
  }
  const auto between = [&](const std::string& text) {
    return report.ranks_per_machine ? fmt::format("{:>13}", text) : "";
  };
  constexpr std::string_view row = "{:<{}}{:>11} {:<24}{:>11}{:>12}{}{:>12}{}\n";
  fmt::print(row, "per rank", width, "device", "", "host", "wire/step", between("off machine"),
             "to host", "");
  for (const Candidate& candidate : report.candidates) {
    const std::int64_t device = candidate.memory.device_bytes();
    const Traffic& traffic = candidate.traffic;
    fmt::print(row, name_of(candidate, report.ranks), width, format_bytes(device),
               bar(device, most), format_bytes(candidate.memory.host_bytes()),
               format_bytes(traffic.wire()), between(format_bytes(traffic.between_machines)),
               format_bytes(traffic.host_link),
               report.fit && device <= *report.fit ? "  fits" : "");
  }
  fmt::print("\n");
}

void print_alternatives(const PlanReport& report) {
  for (const Candidate& each : report.alternatives) {
    fmt::print("\nOr {}: {}. It takes {}, sends {} and copies {}.\n  It gives up {}.\n",
               numbers_of(each), name_of(each, report.ranks),
               format_bytes(each.memory.device_bytes()), format_bytes(each.traffic.wire()),
               format_bytes(each.traffic.host_link), each.gives_up);
  }
  if (!report.alternatives.empty()) fmt::print("\n");
}

void print_items(const Candidate& candidate, bool has_machines) {
  const so::MemoryPlan& memory = candidate.memory;
  const std::int64_t total = memory.device_bytes() + memory.host_bytes();
  constexpr std::string_view row = "{:<10}{:>13}{:>13}  {}\n";
  fmt::print(row, "per rank", "device", "host", "# device, = host");
  for (const auto& [name, item] : memory_items) {
    const std::int64_t device = memory.device.*item;
    const std::int64_t host = memory.host.*item;
    if (device + host > 0) {
      fmt::print(row, name, format_bytes(device), format_bytes(host),
                 bar(device, total) + bar(host, total, '='));
    }
  }
  fmt::print(row, "total", format_bytes(memory.device_bytes()), format_bytes(memory.host_bytes()),
             "");
  fmt::print("\nIn a step, a rank sends {} to the others, and copies {} to and from the host.\n",
             format_bytes(candidate.traffic.wire()), format_bytes(candidate.traffic.host_link));
  if (memory.disk_bytes() > 0)
    fmt::print("It also reads and writes a file of {}.\n", format_bytes(memory.disk_bytes()));
  if (has_machines) {
    fmt::print("Of what it sends, {} stay within its machine, and {} go between machines.\n",
               format_bytes(candidate.traffic.within_machine),
               format_bytes(candidate.traffic.between_machines));
  }
  if (!candidate.gives_up.empty()) {
    fmt::print("It fits only as {}, which gives up {}.\n", numbers_of(candidate),
               candidate.gives_up);
  }
  for (const std::string& note : memory.notes) fmt::print("note: {}\n", note);
}

}  // namespace

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

void print_report(const PlanReport& report, bool json) {
  if (json) return print_json(as_json(report));
  fmt::print("{} ({} frozen) in {}; {}, {}, accumulation {}, {}\n\n",
             counted(report.parameters, "parameter"), report.frozen_parameters,
             counted(report.units, "unit"), counted(report.ranks, "rank"),
             numbers_of(report.candidates.front()), report.accumulation_steps, report.device);
  if (report.candidates.size() > 1) print_comparison(report);
  if (report.chosen) {
    if (report.fit) fmt::print("Least traffic within {}: ", format_bytes(*report.fit));
    fmt::print("{}\n", name_of(*report.chosen, report.ranks));
    print_items(*report.chosen, report.ranks_per_machine.has_value());
    print_alternatives(report);
  }
  for (const std::string& note : report.notes) fmt::print("note: {}\n", note);
}

}  // namespace command
