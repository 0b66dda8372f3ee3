#include <algorithm>
#include <shardopt/config.hpp>
#include <shardopt/detail/config/optimizer.hpp>
#include <shardopt/detail/layout/coordinates.hpp>
#include <shardopt/detail/ops/jobs.hpp>
#include <shardopt/shardopt.hpp>

#include "commands.hpp"
#include "plan_report.hpp"

namespace command {
namespace {

using so::detail::fail;
using so::detail::formatted;
using so::detail::max_exact_ranks;

bool exceeds_nccl(int shard_size, int ranks) {
  return std::max(shard_size, ranks / shard_size) > max_exact_ranks;
}

so::Model read_model(const PlanRequest& request, std::vector<std::string>& notes) {
  if (is_table(request.model))
    return make_model(read_table_file(request.model), request.grouping, notes);
  const auto shapes = safetensors_shapes(request.model, notes);
  refuse_lone_shard(request.model);
  return make_model({.tensors = {shapes.begin(), shapes.end()}}, request.grouping, notes);
}

/// Only the types of the rules matter to a plan.
decltype(so::Options::groups) groups_for(const std::string& rule, bool adam8bit) {
  const so::AnyRule adam =
      adam8bit || rule == "adam8bit" ? so::AnyRule(so::Adam8bit()) : so::Adam();
  if (rule == "muon")
    return {{"", {adam}}, {"muon", {.rule = so::Muon(), .match = so::is_hidden_matrix}}};
  if (rule.empty() || rule.starts_with("adam")) return {{"", {adam}}};
  if (adam8bit) fail("--adam8bit has no effect with the rule {}", rule);
  if (rule == "lion") return {{"", {so::Lion()}}};
  return {{"", {so::Sgd{.momentum = rule == "sgd" ? 0 : 0.9}}}};
}

/// What the flags and the config decide. The rest is compared, or assumed.
so::ConfigValues decided(const PlanRequest& request, so::Options& options,
                         std::vector<std::string>& notes) {
  options.groups = groups_for(request.rule, request.adam8bit);
  if (request.config.empty()) return request.given;
  const so::Config config = read_plan_config(request.config, request.given, notes);
  if (request.rule.empty() && config.rule.value) {
    const bool has_momentum = config.rule.value == "SGD" && config.momentum.value != 0;
    options.groups =
        groups_for(has_momentum ? "sgd-momentum" : so::detail::lower_case(*config.rule.value),
                   request.adam8bit);
    if (config.rule.value == "Muon") options.groups["muon"].match = so::detail::config::is_for_muon;
  }
  options.offload_ratio = config.offload_ratio.value.value_or(1);
  options.gather = config.gather.value.value_or(so::Gather::exact);
  if (!config.precision.value)
    notes.push_back(formatted("{} is auto, and was taken as bf16", config.precision.source));
  if (!config.accumulation_steps.value)
    notes.push_back(formatted("{} is auto, and was taken as 1", config.accumulation_steps.source));
  return {.ranks = config.ranks.value,
          .stage = config.gather.value ? 3 : config.stage.value,
          .precision = config.precision.value,
          .offload = config.offload.value,
          .accumulation_steps = config.accumulation_steps.value,
          .lean = config.lean.value == true &&
                  config.precision.value.value_or(so::DType::bf16) == so::DType::bf16,
          .shard_size = so::shard_size_of(config)};
}

std::vector<so::PolicyChoice> choices(const so::ConfigValues& values, bool lean) {
  const so::DType precision = values.precision.value_or(so::DType::bf16);
  std::vector<so::PolicyChoice> all;
  if (values.stage && values.offload) return {{*values.stage, precision, *values.offload, lean}};
  const bool is_hybrid = values.shard_size.value_or(0) > 0 && values.shard_size != values.ranks;
  for (const auto offload : so::all_offloads) {
    if (uses_disk(offload) && !values.offload) continue;  // It leaves no more room on the device.
    for (int stage = offloads_weights(offload) ? 3 : 0; stage <= 3; ++stage) {
      if (stage == 0 && is_hybrid && !values.stage) continue;
      if (values.stage.value_or(stage) == stage && values.offload.value_or(offload) == offload)
        all.push_back({stage, precision, offload, lean});
    }
  }
  return all;
}

/// Plans one model for one job in each setting that is still open.
class Planner {
 public:
  Planner(const so::Model& model, const StepShape& step, const so::ConfigValues& values,
          std::optional<std::int64_t> fit)
      : model_(model), step_(step), values_(values), fit_(fit) {}

  /// One for each stage and offload. With a size to fit, each has its best shard size.
  [[nodiscard]] std::vector<Candidate> candidates(const so::Options& options, bool lean) const {
    std::vector<Candidate> all;
    for (const so::PolicyChoice& choice : choices(values_, lean)) {
      std::vector<Candidate> sized{plan(choice, options, values_.shard_size.value_or(0))};
      const int machine = step_.ranks_per_machine;
      for (int size = machine;
           fit_ && !values_.shard_size && choice.stage > 0 && size < step_.ranks; size += machine) {
        if (step_.ranks % size == 0) sized.push_back(plan(choice, options, size));
      }
      all.push_back(best(sized).value_or(sized.front()));
    }
    return all;
  }

  /// Of those that fit and can run, the one that sends least on the slow links, and then on the
  /// fast ones.
  [[nodiscard]] std::optional<Candidate> best(const std::vector<Candidate>& all) const {
    const auto cost = [&](const Candidate& each) {
      const Traffic& traffic = each.traffic;
      const bool has_network = step_.ranks_per_machine < step_.ranks;
      return std::tuple(
          !step_.on_cpu && exceeds_nccl(each.shard_size, step_.ranks),
          (has_network ? traffic.between_machines : traffic.wire()) + traffic.host_link,
          traffic.within_machine, each.memory.device_bytes());
    };
    std::optional<Candidate> chosen;
    for (const Candidate& each : all) {
      if (each.memory.device_bytes() <= fit_ && (!chosen || cost(each) < cost(*chosen)))
        chosen = each;
    }
    return chosen;
  }

 private:
  [[nodiscard]] Candidate plan(const so::PolicyChoice& choice, so::Options options,
                               int shard_size) const {
    options.shard_size = shard_size;
    const so::Topology topology =
        step_.on_cpu
            ? so::Topology{so::DeviceKind::cpu, so::TransportKind::mpi, step_.ranks_per_machine}
            : so::Topology{so::DeviceKind::cuda, so::TransportKind::nccl};
    const auto memory =
        so::with_optimizer_type(choice, [&]<class Optimizer>(std::type_identity<Optimizer>) {
          return Optimizer::plan(model_, options, step_.ranks, topology);
        });
    return {choice, shard_size > 0 ? shard_size : step_.ranks, memory,
            count_traffic(model_, step_, choice, shard_size)};
  }

  const so::Model& model_;
  StepShape step_;
  const so::ConfigValues& values_;
  std::optional<std::int64_t> fit_;
};

std::string what_is_given_up(const StepShape& step, bool lean, bool adam8bit) {
  const bool rounds = step.micro_batches == 1 && step.muon_elements == 0;
  const std::string sums = rounds ? "the last 16 bits of the sum of gradients"
                                  : "only the rounding of ties to even, in the bf16 weights";
  if (!adam8bit) return lean ? sums : "";
  return formatted("Adam's exact moments, which are kept in 8 bits{}",
                   lean && rounds ? ", and " + sums : "");
}

/// Tries the precisions and rules that are open, from the most exact on. The first that fits is
/// chosen, and the later ones are its alternatives.
void choose_fitting(PlanReport& report, const Planner& planner, const StepShape& step,
                    const so::Options& given, bool may_be_lean, bool may_be_8bit) {
  const bool is_lean = report.candidates.front().policies.lean;
  std::vector<std::pair<bool, bool>> variants{{false, false}};
  if (may_be_lean) variants.emplace_back(true, false);
  if (may_be_8bit) variants.emplace_back(may_be_lean, true);
  std::int64_t least = INT64_MAX;
  for (const auto& [lean, adam8bit] : variants) {
    so::Options options = given;
    if (adam8bit) options.groups[""].rule = so::Adam8bit();
    std::vector<Candidate> all =
        lean || adam8bit ? planner.candidates(options, lean || is_lean) : report.candidates;
    for (Candidate& each : all) {
      each.adam8bit = each.adam8bit || adam8bit;
      each.gives_up = what_is_given_up(step, lean, adam8bit);
      least = std::min(least, each.memory.device_bytes());
    }
    const std::optional<Candidate> best = planner.best(all);
    if (best && report.chosen) report.alternatives.push_back(*best);
    if (best && !report.chosen) report.chosen = best, report.candidates = std::move(all);
  }
  if (report.chosen) return;
  fail<so::MemoryError>(
      "nothing fits in {} on {}: the least is {}. Use more ranks, smaller units or another setting",
      so::format_bytes(report.fit.value_or(0)), counted(report.ranks, "rank"),
      so::format_bytes(least));
}

}  // namespace

void plan(const PlanRequest& request, bool json) {
  PlanReport report{.ranks_per_machine = request.ranks_per_machine,
                    .device = request.on_cpu ? "on the CPU" : "CUDA with NCCL",
                    .fit = request.fit};
  so::Options options{.ema = {.decay = request.ema ? 0.999 : 0}};
  so::ConfigValues values = decided(request, options, report.notes);
  if (!values.ranks) fail("plan needs --ranks");
  if (values.stage && !values.offload && !request.fit) values.offload = so::OffloadKind::none;
  report.ranks = *values.ranks;
  report.accumulation_steps = values.accumulation_steps.value_or(1);

  const so::Model model = read_model(request, report.notes);
  report.parameters = model.elements();
  report.units = std::ssize(model.units());
  for (const so::ParamId param : model.params())
    report.frozen_parameters += model.options(param).frozen ? model.shape(param).elements() : 0;

  options.accumulation_steps = report.accumulation_steps;
  std::int64_t muon_elements = 0;
  if (options.groups.contains("muon")) {
    for (const so::ParamId param : model.params()) {
      if (!model.options(param).frozen &&
          options.groups["muon"].match(model.name(param), model.shape(param)))
        muon_elements += model.shape(param).elements();
    }
    if (muon_elements == 0) fail("the model has no trainable hidden matrix for Muon");
    report.notes.push_back(
        formatted("Muon has {}, and Adam the rest", counted(muon_elements, "parameter")));
  }
  const StepShape step{report.ranks,
                       std::min(report.ranks, request.ranks_per_machine.value_or(report.ranks)),
                       report.accumulation_steps,
                       muon_elements,
                       request.on_cpu,
                       options.gather,
                       options.offload_ratio};
  const Planner planner(model, step, values, request.fit);
  report.candidates = planner.candidates(options, values.lean == true);
  const std::string_view rule = options.groups[""].rule.name();
  for (Candidate& each : report.candidates) each.adam8bit = rule == so::Adam8bit::name;
  if (request.fit) {
    choose_fitting(report, planner, step, options, !values.precision && values.lean != true,
                   rule == so::Adam::name && !request.rule.starts_with("adam"));
  } else if (report.candidates.size() == 1) {
    report.chosen = report.candidates.front();
  }
  const int shard_size = report.chosen.value_or(report.candidates.back()).shard_size;
  if (!request.on_cpu && exceeds_nccl(shard_size, report.ranks)) {
    report.notes.push_back(formatted(
        "over NCCL, the default Reduction::exact serves up to {0} ranks in a shard group, and "
        "up to {0} such groups. Choose a shard size within that, or use Reduction::native",
        max_exact_ranks));
  }
  report.notes.push_back(
      formatted("activations are not counted{}",
                request.on_cpu ? "" : ", nor the CUDA context and NCCL's own buffers"));
  print_report(report, json);
}

}  // namespace command
