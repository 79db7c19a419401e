#include "ops/case_file.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

namespace moegraph::test {
namespace {

using nlohmann::json;

// A number, a nested list or a {length, fill, step, at}, flattened.
template <class T>
std::vector<T> values_of(const json& node) {
  std::vector<T> values;
  if (node.is_array()) {
    for (const json& item : node) std::ranges::copy(values_of<T>(item), std::back_inserter(values));
  } else if (node.is_object()) {
    const T fill = values_of<T>(node.value("fill", json(0)))[0];
    const T step = node.value("step", T{0});
    for (int i = 0; i < node.at("length"); ++i) values.push_back(fill + step * static_cast<T>(i));
    const json at = node.value("at", json::object());
    for (const auto& [i, value] : at.items()) values.at(std::stoi(i)) = values_of<T>(value)[0];
  } else if (node.is_string()) {
    values.push_back(static_cast<T>(std::stod(node.get<std::string>())));
  } else {
    values.push_back(node.is_boolean() ? static_cast<T>(node.get<bool>()) : node.get<T>());
  }
  return values;
}

std::int64_t repeats(const json& entry) { return entry.value("repeat", 1); }
std::int64_t columns(const json& entry) {
  return std::ssize(values_of<float>(entry.at("rows")[0]));
}

DType dtype_from(const json& node, const char* key, const char* otherwise) {
  const std::optional<DType> dtype = dtype_named(node.value(key, otherwise));
  if (!dtype) throw std::runtime_error("unknown dtype in " + node.dump());
  return *dtype;
}

json known_keys(json node, const std::set<std::string>& keys) {
  for (const auto& item : node.items()) EXPECT_THAT(keys, testing::Contains(item.key()));
  return node;
}

Pad pad_from(const json& args) {
  const std::map<std::string, Pad> pads{
      {"first", Pad::kFirst}, {"mirror", Pad::kMirror}, {"skip", Pad::kSkip}};
  return pads.at(args.value("pad", "first"));
}

RowPadding padding_from(const json& args) {
  RowPadding padding{.is_padding =
                         values_of<std::int64_t>(args.value("is_padding", json::array()))};
  if (args.contains("num_valid")) padding.num_valid = args["num_valid"].get<std::int64_t>();
  return padding;
}

}  // namespace

std::vector<Case> Case::load_all() {
  // The GPU bundle runs this program away from the sources.
  const char* moved = std::getenv("MOEGRAPH_TESTS_DIR");
  const std::string folder = moved != nullptr ? moved : MOEGRAPH_TESTS_DIR;
  const json file = json::parse(std::ifstream(folder + "/cases.json"));
  std::vector<Case> cases;
  for (const json& entry : file.at("cases")) {
    cases.emplace_back().entry_ = std::make_shared<json>(entry);
  }
  return cases;
}

std::string Case::name() const { return entry_->at("name"); }
std::string Case::operation() const { return entry_->at("op"); }

std::optional<std::string> Case::refusal() const {
  const json& expected = entry_->at("expect");
  if (!expected.contains("refused")) return std::nullopt;
  return expected["refused"].get<std::string>();
}

GateProblem Case::gate_problem() const {
  const json args = known_keys(entry_->at("args"), {"k", "scoring", "bias", "scale", "pad",
                                                    "index_dtype", "num_valid", "is_padding"});
  const std::map<std::string, Scoring> scorings{{"softmax", Scoring::kSoftmax},
                                                {"sigmoid", Scoring::kSigmoid},
                                                {"sqrtsoftplus", Scoring::kSqrtSoftplus}};
  return {.settings = {.experts = columns(*entry_),
                       .k = args.at("k"),
                       .scoring = scorings.at(args.value("scoring", "softmax")),
                       .bias = values_of<float>(args.value("bias", json::array())),
                       .scale = args.value("scale", 1.0F),
                       .pad = pad_from(args)},
          .logits = tiled(values_of<float>(entry_->at("rows")), repeats(*entry_)),
          .dtype = dtype_from(*entry_, "dtype", "float32"),
          .index_dtype = dtype_from(args, "index_dtype", "int32"),
          .padding = padding_from(args)};
}

AlignProblem Case::align_problem() const {
  const json args = known_keys(entry_->at("args"),
                               {"num_experts", "block_size", "pad", "num_valid", "is_padding"});
  return {.settings = {.experts = args.at("num_experts"),
                       .k = columns(*entry_),
                       .block_size = args.at("block_size"),
                       .pad = pad_from(args)},
          .ids = values_of<std::int64_t>(entry_->at("rows")),
          .padding = padding_from(args)};
}

SampleProblem Case::sample_problem(int seeds) const {
  const json args = known_keys(entry_->at("args"), {"temperature", "top_k", "top_p", "min_p"});
  SampleProblem problem{.columns = columns(*entry_),
                        .logits = tiled(values_of<float>(entry_->at("rows")), seeds),
                        .filters = {},
                        .seeds = {},
                        .dtype = dtype_from(*entry_, "dtype", "float32")};
  const std::int64_t rows = problem.rows() / seeds;
  for (std::int64_t t = 0; t < problem.rows(); ++t) {
    const auto setting = [&]<class T>(const char* key, T otherwise) {
      const std::vector<T> values = values_of<T>(args.value(key, json(otherwise)));
      return values[t % values.size()];
    };
    problem.filters.push_back({setting("temperature", 1.0F), setting("top_k", std::int64_t{0}),
                               setting("top_p", 1.0F), setting("min_p", 0.0F)});
    problem.seeds.push_back(t / rows);
  }
  return problem;
}

void Case::expect(const reference::Gated& actual) const {
  for (const auto& [key, node] : entry_->at("expect").items()) {
    if (key == "weights") {
      EXPECT_THAT(actual.weights,
                  testing::Pointwise(testing::FloatNear(1e-4F),
                                     tiled(values_of<float>(node), repeats(*entry_))));
    } else {
      const std::map<std::string, Ints> fields{{"ids", actual.ids}, {"status", actual.status}};
      EXPECT_EQ(fields.at(key), tiled(values_of<std::int64_t>(node), repeats(*entry_))) << key;
    }
  }
}

void Case::expect(const reference::Aligned& actual, std::int64_t padded_rows) const {
  const AlignProblem problem = align_problem();
  const std::int64_t pairs = std::ssize(problem.ids);
  const std::int64_t filler = pairs + padded_rows * problem.settings.k;
  const std::map<std::string, Ints> fields{
      {"sorted_ids", actual.sorted_ids}, {"block_experts", actual.block_experts},
      {"total", actual.total},           {"counts", actual.counts},
      {"offsets", actual.offsets},       {"slots", actual.slots},
      {"invalid", actual.invalid}};
  for (const auto& [key, node] : entry_->at("expect").items()) {
    Ints expected = values_of<std::int64_t>(node);
    if (padded_rows > 0 && key == "sorted_ids") {
      std::ranges::replace(expected, pairs, filler);
      expected.resize(actual.sorted_ids.size(), filler);
    } else if (padded_rows > 0 && key == "block_experts") {
      expected.resize(actual.block_experts.size(), problem.settings.pad == Pad::kSkip ? -1 : 0);
    }
    EXPECT_EQ(fields.at(key), expected) << key;
  }
}

void Case::expect(const Sampled& actual) const {
  const json expected = known_keys(entry_->at("expect"), {"drawn", "status"});
  const std::int64_t rows = std::ssize(entry_->at("rows"));
  std::vector<std::set<std::int64_t>> drawn(rows);
  for (std::size_t t = 0; t < actual.tokens.size(); ++t) drawn[t % rows].insert(actual.tokens[t]);
  EXPECT_EQ(drawn, expected.at("drawn").get<decltype(drawn)>());
  if (expected.contains("status")) {
    EXPECT_EQ(actual.status,
              tiled(expected["status"].get<Ints>(), std::ssize(actual.status) / rows));
  }
}

}  // namespace moegraph::test
