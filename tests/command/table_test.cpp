#include "command/run.hpp"

namespace test {
namespace {

// NOLINTBEGIN(*-missing-comma): long texts

std::string plan_table(const ScratchFolder& folder, const std::string& text,
                       const char* name = "table") {
  write_file(folder / name, text);
  return fmt::format("plan {} --ranks 2 --stage 3", (folder / name).string());
}

nlohmann::json plan_of_table(const std::string& text, const char* name = "table") {
  const ScratchFolder folder;
  return command_json(plan_table(folder, text, name));
}

/// The notes must be the same too.
void check_same_plan(const std::string& clean, const std::vector<std::string>& tables,
                     const char* name = "table") {
  const nlohmann::json expected = plan_of_table(clean);
  for (const std::string& table : tables) {
    INFO(table);
    CHECK(plan_of_table(table, name) == expected);
  }
}

bool notes_say(const nlohmann::json& plan, std::string_view part) {
  return plan["notes"].dump().find(part) != std::string::npos;
}

constexpr const char* matrices = "a.weight 300x700\nb.weight 700x500\n";
constexpr const char* with_vectors =
    "token 1x8\nh.0.fc.weight 1280x64\nh.0.fc.bias 1280\nscale []\n";

TEST_CASE("titles, headers, totals and footers are no tensors") {
  const std::string clean = matrices;
  CHECK(plan_of_table(clean)["parameters"] == (300 * 700) + (700 * 500));
  check_same_plan(
      clean,
      {clean + "Total 560000\n", clean + "Gesamt: 560,000\n", clean + "Total 560000x1\n",
       clean + "-----\nTotal params: 560,000\nTrainable params: 560,000\nNon-trainable params: 0\n",
       clean + "\nExported 2024-05-01\n", "Model's state_dict:\n" + clean,
       "Llama 2\nRun 7 of 2024-05-01, 224x224\n\nname shape\n" + clean,
       "Modell 2\nBezeichnung;Form\na.weight;300x700\nb.weight;700x500\n",
       "0,1\na.weight,300x700\nb.weight,700x500\n",
       "name,shape\na.weight,300x700\nsubtotal,210000\nname,shape\nb.weight,700x500\n",
       "a 210000\n  a.weight (300, 700)\nb 350000\n  b.weight (700, 500)\n"});
}

TEST_CASE("the name and the shape are found among other columns") {
  check_same_plan(with_vectors,
                  {",name,shape\n0,token,\"(1, 8)\"\n1,h.0.fc.weight,\"(1280, "
                   "64)\"\n2,h.0.fc.bias,\"(1280,)\"\n3,scale,()\n",
                   "token,\"[1, 8]\",torch.float32,8\nh.0.fc.weight,\"[1280, "
                   "64]\",torch.float32,81920\nh.0.fc.bias,[1280],torch.float32,1280\nscale,[],"
                   "torch.float32,1\n",
                   "token torch.Size([1, 8]) True\nh.0.fc.weight torch.Size([1280, 64]) "
                   "True\nh.0.fc.bias torch.Size([1280]) True\nscale torch.Size([]) True\n",
                   "            name    shape  layer\n0          token      1x8      7\n1  "
                   "h.0.fc.weight  1280x64      7\n2    h.0.fc.bias     1280      7\n3          "
                   "scale       ()      7\n\n[4 rows x 3 columns]\n",
                   "| Params | Shape | Name |\n|--:|:--|---|\n| 8 | 1 × 8 | `token` |\n| 81,920 | "
                   "1,280 × 64 | `h.0.fc.weight` |\n| 1,280 | 1,280 | `h.0.fc.bias` |\n| 1 | 1 | "
                   "`scale` |\n| **83,209** | | **Total** |\n",
                   "┌───┐\n│ token │ 1x8 │ 0,0 MB │\n│ h.0.fc.weight │ 1280x64 │ 0,3 MB │\n│ "
                   "h.0.fc.bias │ 1280 │ 0,0 MB │\n│ scale │ [] │ 0,0 MB │\n└───┘\n",
                   "name;rows;cols;bytes\ntoken;1;8;32\nh.0.fc.weight;1280;64;327680\nh.0.fc.bias;"
                   "1280;;5120\nscale;1;;4\n",
                   "Layer: token | Size: (1, 8)\nname=h.0.fc.weight shape=[1280 64]\nh.0.fc.bias: "
                   "(1280,)  # 3 more\nscale = ()\n",
                   "{'token': torch.Size([1, 8]), 'h.0.fc.weight': torch.Size([1280, 64]), "
                   "'h.0.fc.bias': torch.Size([1280]), 'scale': torch.Size([])}",
                   "[('token', (1, 8)),\n ('h.0.fc.weight', (1280, 64)),\n ('h.0.fc.bias', "
                   "(1280,)),\n ('scale', ())]"});
  check_same_plan(matrices, {"a.weight 300 × 700\nb.weight 700×500\n",
                             "+---+\n| Modules | Parameters |\n+---+\n| a.weight | 210,000 |\n| "
                             "b.weight | 350 000 |\n+---+\nTotal Trainable Params: 560000\n",
                             "a.weight 210,000\nb.weight 350,000\n",
                             "shape,name,\n300x700,a.weight,0\n700x500,b.weight,1\n",
                             "#REF!,a.weight,300x700\n1,b.weight,700x500\n",
                             "\x1b[32ma.weight\x1b[0m 300x700\nb.weight 700x500\n",
                             "a.weight,300x700,210000\nb.weight,700x500,350000\n",
                             "name,shape\na.weight,\"300,700\"\nb.weight,\"700,500\"\n",
                             "a.weight\t300, 700\nb.weight\t700, 500\n",
                             "module,parameter,shape\na,weight,300x700\nb,weight,700x500\n"});
}

TEST_CASE("a name may look like anything in a table of two columns") {
  const auto plan = plan_of_table(
      "0 3x4\nx 5\nf16 7\nsize 11\ntotal 2x9\nsum.bias 13\n['p']['w'] [17]\nns::w 19\n");
  CHECK(plan["parameters"] == 12 + 5 + 7 + 11 + 18 + 13 + 17 + 19);
  CHECK(plan["units"] == 8);
  CHECK(plan_of_table("0,768\n1,1280\n")["parameters"] == 768 + 1280);
  CHECK(plan_of_table("w 2x2\nv 2x2\nb 8\n")["parameters"] == 16);
}

TEST_CASE("JSON may be a map, records or columns") {
  check_same_plan(
      matrices,
      {R"({"a.weight": [300, 700], "b.weight": "700x500", "total": 560000})",
       R"({"a.weight": ["300", "700"], "b.weight": "700 × 500"})",
       R"({"a.weight": 210000, "b.weight": 350000})",
       R"({"model": "m", "version": 2, "tensors": [["a.weight", [300, 700]], ["b.weight", [700, 500]]]})",
       R"([{"name": "a.weight", "shape": [300, 700], "numel": 210000}, {"shape": [700, 500], "name": "b.weight", "numel": 350000}])",
       R"({"name": {"0": "a.weight", "1": "b.weight"}, "shape": {"0": [300, 700], "1": [700, 500]}})",
       R"({"__metadata__": {"format": "pt"}, "a.weight": {"dtype": "F32", "shape": [300, 700], "data_offsets": [0, 840000]}, "b.weight": {"shape": [700, 500]}})",
       R"({"a": {"weight": [300, 700]}, "b": {"weight": [700, 500]}})",
       "{\"name\": \"a.weight\", \"shape\": [300, 700]}\n{\"name\": \"b.weight\", \"shape\": [700, "
       "500]}\n",
       "{\n\"a.weight\": [300, 700],\n\"b.weight\": [700, 500],\n}"},
      "shapes.json");
}

TEST_CASE("what is ambiguous or damaged is an error with the line and the cause") {
  const std::string clean = matrices;
  const ScratchFolder folder;
  for (const auto& [text, place, cause] :
       std::vector<std::tuple<std::string, const char*, const char*>>{
           {"a.weight 300,700\n", "line 1", "one number or several dimensions"},
           {"a.weight 300 700\n", "line 1", "which of its numbers"},
           {clean + "c.weight [50,257, 768]\n", "line 3", "thousands"},
           {clean + "c.weight [1,024]\n", "line 3", "thousands"},
           {clean + "c.weight [300, V]\n", "line 3", "is no shape"},
           {clean + "c.weight [300", "line 3", "is no shape"},
           {clean + "c.weight 300 x V\n", "line 3", "a name and a shape"},
           {clean + "c.weight 210 K\n", "line 3", "is no shape"},
           {clean + "c.weight 1.024\n", "line 3", "is no shape"},
           {"name,shape\ntoken,\na.weight,3x4\n", "line 2", "a name and a shape"},
           {"name,numel\ntoken,NaN\na.weight,12\n", "line 2", "a name and a shape"},
           {",name,shape\n0,,3x4\n", "line 2", "a name and a shape"},
           {R"({"a.weight": [3, 4], "b.wei)", "never closed", "cut short"},
           {"{\"a.weight\": [\n3,\n4\n],\n}", "line 5", "bad JSON"},
           {R"({"Namen": ["a.weight", "b.weight"], "Anzahl": [3, 4]})", "columns", "known heading"},
           {clean + "token\n", "line 3", "a name and a shape"},
           {clean + "Decoder\nc.weight 3\n", "line 3", "Start the line with #"},
           {"a.weight 3x4 32\n", "line 1", "neither the elements nor the bytes"},
           {"a.weight 3x4 b.weight 3x4\n", "line 1", "could be the shape"},
           {"a.weight [3, 4] [1, 4]\n", "line 1", "could be the shape"},
           {"name,shape,count\na.weight,3x4,32\n", "line 2", "12 elements, but the count is 32"},
           {"name,bytes\na.weight,48\n", "line 2", "by its heading"},
           {"0 a.weight\n1 b.weight\n", "line 1", "a name and a shape"},
           {"0 a.weight (3, 4)\n.. ... ...\n99 z.weight (3, 4)\n", "line 2", "cut short"},
           {"0 model.layers.0.self_att... (3, 4)\n", "line 1", "cut short"},
           {"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 5481\n", "line 1",
            "a name and a shape"},
           {R"({"a.weight": [3, null]})", "a.weight", "is no shape"}}) {
    INFO(std::string(text));
    for (const char* part : {place, cause}) check_command_fails(plan_table(folder, text), part);
  }
}

TEST_CASE("a table has a limit on its values") {
  const ScratchFolder folder;
  std::string text;
  for (int line = 0; line <= 5'000'000; ++line) text += "a 1\n";
  check_command_fails(plan_table(folder, text), "more than 10000000 values");
}

TEST_CASE("a line that could have been meant otherwise gets a note") {
  const std::string clean = matrices;
  const auto cut = plan_of_table(clean + "Total 990000\n");
  CHECK(cut["parameters"] == 560'000);
  CHECK(notes_say(
      cut, "line 3, 'Total 990000', was passed over as a total, though the tensors have 560000"));
  const ScratchFolder folder;
  check_command_fails(plan_table(folder, "Llama 2\n" + clean), "line 1, 'Llama 2', may be a title");

  for (const char* text : {"a.weight 3x4 False\nb.weight 5 True\n",
                           "name,shape,frozen\na.weight,3x4,yes\nb.weight,5,no\n"}) {
    const auto plan = plan_of_table(text);
    CHECK(plan["frozen_parameters"] == 12);
    CHECK(notes_say(plan, "taken as frozen, such as 'a.weight'"));
  }
  CHECK(plan_of_table("a.weight 3x4 False\nb.weight 5 False\n")["frozen_parameters"] == 0);
  CHECK(plan_of_table(
            "name,shape,tied\na.weight,3x4,False\nb.weight,5,True\n")["frozen_parameters"] == 0);
}

// NOLINTEND(*-missing-comma)

}  // namespace
}  // namespace test
