#include "support/files.hpp"

#include <cctype>
#include <fstream>
#include <iterator>
#include <sstream>
#include <stdexcept>

namespace test {
namespace {

std::ifstream open(const std::string& path) {
  std::ifstream file(SHARDOPT_TESTS_DIR "/" + path);
  if (!file) throw std::runtime_error("cannot read " + path);
  return file;
}

std::string unit_of(const std::string& name) {
  for (std::size_t dot = name.size(); (dot = name.rfind('.', dot - 1)) != std::string::npos;) {
    if (std::isdigit(name[dot + 1]) != 0) return name.substr(0, name.find('.', dot + 1));
  }
  return name.substr(0, name.rfind('.'));
}

}  // namespace

std::map<std::string, std::vector<double>> read_fixture(const std::string& name) {
  std::ifstream file = open("fixtures/" + name);
  std::map<std::string, std::vector<double>> rows;
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string key;
    if (words >> key && key != "#") rows[key].assign(std::istream_iterator<double>(words), {});
  }
  return rows;
}

shardopt::Model read_shapes(const std::string& name, std::int64_t shrink) {
  std::ifstream file = open("shapes/" + name + ".tsv");
  shardopt::Model model;
  std::map<std::string, shardopt::UnitId> units;
  for (std::string tensor, shape; file >> tensor >> shape;) {
    std::int64_t elements = 1;
    std::istringstream dimensions(shape);
    for (std::string dimension; std::getline(dimensions, dimension, 'x');)
      elements *= std::stoll(dimension);
    const std::string unit = unit_of(tensor);
    if (!units.contains(unit)) units[unit] = model.add_unit(unit);
    model.add_param(units[unit], tensor, {elements / shrink});
  }
  return model;
}

}  // namespace test
