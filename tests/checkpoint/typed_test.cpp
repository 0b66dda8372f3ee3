#include "support/checkpoints.hpp"

namespace test {
namespace {

TEST_CASE("a model that mixes types resumes on other ranks, and under other policies") {
  const Job saver{3, {3, so::DType::bf16}};
  check_resumes(typed_script(2, 4), 2, saver, {saver, {2, {1, so::DType::bf16, Offload::cpu}}});
}

TEST_CASE("integers and frozen masters leave and come back unrounded, by every road") {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  const so::ParamId base =
      model.add_param(unit, "base", {700}, {.frozen = true, .keeps_master = true});
  const so::ParamId codes =
      model.add_param(unit, "codes", {700}, {.frozen = true, .type = so::DType::uint8});
  const Values fine = noise(1, 700);
  const ScratchFolder folder;
  const fs::path file = folder / "model.safetensors";
  train({3, {3, so::DType::bf16}}, model, [&](TestOptimizer& opt, so::Group&) {
    opt.set_weight(base, fine);
    opt.set_weight(codes, Values(700, 200));
    save(opt, folder / "run");
    export_weights(opt, file);
    check_error([&] { export_weights(opt, file, {.dtype = so::DType::int8}); }, {"must be fp32"});
  });
  CHECK(read_safetensors(file).at("base") == raw_tensor(fine, {700}));
  CHECK(read_safetensors(file).at("codes") == RawTensor{"U8", {700}, std::string(700, '\xC8')});

  for (const bool resumes : {true, false}) {
    train({2, {1, so::DType::fp16}}, model, [&](TestOptimizer& opt, so::Group&) {
      resumes ? void(resume(opt, folder / "run")) : void(load_weights(opt, file));
      CHECK(opt.master_weight(base) == fine);
      CHECK(opt.master_weight(codes) == Values(700, 200));
    });
  }

  so::Model floats;
  floats.add_param(floats.add_unit("unit"), "codes", {700});
  train({}, floats, [&](TestOptimizer& opt, so::Group&) {
    check_error<so::FileError>([&] { load_weights(opt, file); }, {"'codes' is U8"});
    check_error<so::FileError>([&] { resume(opt, folder / "run", {.allow_missing = true}); },
                               {"'codes' is U8"});
  });
}

TEST_CASE("a trainer's arrays can be read by any rank, and their damage stops a resume") {
  const TwoUnits m;
  const ScratchFolder folder;
  const auto array_of = [](int rank) {
    return std::string(3 << 20, static_cast<char>('a' + rank));
  };
  train({}, m.model, [&](TestOptimizer& opt, so::Group& group) {
    opt.set_all(1);
    const std::string own = array_of(group.rank());
    const fs::path saved =
        save(opt, folder / "run", {.arrays = {{"own", std::as_bytes(std::span(own))}}});
    CHECK(so::read_saved_array(saved, 1 - group.rank(), "own") == array_of(1 - group.rank()));
    check_error<so::FileError>([&] { so::read_saved_array(saved, 0, "other"); },
                               {"has no 'array/other'"});
    check_error<so::FileError>([&] { so::read_saved_array(saved, 2, "own"); },
                               {"no file of rank 2"});
    group.barrier();
    if (group.rank() == 0) {
      std::string bytes = read_file(saved / "rank-00001.safetensors");
      bytes[bytes.size() / 2] = 'x';
      write_file(saved / "rank-00001.safetensors", bytes);
    }
    check_error<so::FileError>([&] { resume(opt, folder / "run"); }, {"is damaged"});
  });
}

}  // namespace
}  // namespace test
