// Parses what a module declares. Bodies are left as text until a kernel is first used.
#include "decoder.h"

Text trim(Text text) {
  while (!text.empty() && u8(text.front()) <= ' ') text.remove_prefix(1);
  while (!text.empty() && u8(text.back()) <= ' ') text.remove_suffix(1);
  return text;
}

std::vector<Text> split(Text text, char separator) {
  std::vector<Text> pieces;
  pieces.reserve(4);
  size_t start = 0;
  int depth = 0;
  for (size_t i = 0; i <= text.size(); i++) {
    char c = i < text.size() ? text[i] : separator;
    depth += (c == '{' || c == '(' || c == '[') - (c == '}' || c == ')' || c == ']');
    if (depth || !(c == separator || (separator == ' ' && u8(c) < ' '))) continue;
    if (Text piece = trim(text.substr(start, i - start)); !piece.empty()) pieces.push_back(piece);
    start = i + 1;
  }
  return pieces;
}

Type type_named(Text name) {
  static constexpr std::pair<Text, Type> TYPES[] = {{"b32", B32},
                                                    {"f32", F32},
                                                    {"s32", {'s', 32}},
                                                    {"s64", {'s', 64}},
                                                    {"b64", B64},
                                                    {"u32", {'u', 32}},
                                                    {"u64", {'u', 64}},
                                                    {"pred", PRED},
                                                    {"b16", {'b', 16}},
                                                    {"u16", {'u', 16}},
                                                    {"s16", {'s', 16}},
                                                    {"f64", F64},
                                                    {"b8", {'b', 8}},
                                                    {"u8", {'u', 8}},
                                                    {"s8", {'s', 8}},
                                                    {"f16", {'h', 16}},
                                                    {"bf16", {'g', 16}},
                                                    {"tf32", {'t', 32}},
                                                    {"f16x2", {'h', 16, true}},
                                                    {"bf16x2", {'g', 16, true}}};
  for (auto& [known, type] : TYPES)
    if (known == name) return type;
  return {};
}

Variable parse_variable(Text text) {
  Variable variable{};
  size_t equals = text.find('=');
  auto words = split(text.substr(0, equals), ' ');
  u32 element = 0;
  bool pointer = false;
  for (size_t i = 0; i + 1 < words.size(); i++) {
    Text word = words[i].substr(1);
    if (word == "align") {
      (pointer ? variable.pointee_alignment : variable.alignment) = atoi(words[++i].data());
    } else if (word == "ptr") pointer = true;
    else if (word == "extern") variable.external = true;
    else if (Type type = type_named(word); type.kind) element = type.bits / 8;
    else if (word != "visible" && word != "weak" && !pointer) variable.space = word;
  }
  if (!element) throw BadPtx{"cannot read the declaration `" + std::string(text) + "`"};
  size_t bracket = words.back().find('[');
  variable.name = words.back().substr(0, bracket);
  variable.size = element * (bracket == Text::npos ? 1 : atoi(words.back().data() + bracket + 1));
  variable.alignment = std::max(variable.alignment, element);
  if (equals != Text::npos) {
    Text values = trim(text.substr(equals + 1));
    for (Text value : split(values[0] == '{' ? values.substr(1, values.size() - 2) : values, ',')) {
      bool real = value.starts_with("0f") || value.starts_with("0d");
      u64 bits = strtoull(value.data() + 2 * real, nullptr, real ? 16 : 0);
      for (u32 i = 0; i < element; i++) variable.initial.push_back(bits >> 8 * i);
    }
  }
  return variable;
}

namespace {

// The oldest architecture and version of PTX that have each feature, from the manual's notes.
constexpr struct {
  const char* spelling;
  int target, version;
} FEATURES[] = {
    {"shfl.sync", 30, 60},    {"match.a", 70, 60},     {"ldmatrix", 75, 65},
    {".m16n8k8", 75, 65},     {"tanh.approx", 75, 70}, {"ex2.approx.f16", 75, 70},
    {".m16n8k16", 80, 70},    {"cp.async", 80, 70},    {"redux.sync", 80, 70},
    {".tf32", 80, 70},        {".bf16", 80, 70},       {".NaN", 80, 70},
    {"min.f16", 80, 70},      {"max.f16", 80, 70},     {".f16x2.f32", 80, 70},
    {"cvt.f32.bf16", 80, 71}, {"add.rn.bf16", 90, 78}, {"sub.rn.bf16", 90, 78},
    {"mul.rn.bf16", 90, 78},
};
constexpr std::pair<int, int> FIRST_VERSIONS[] = {{70, 60}, {75, 63}, {80, 70},
                                                  {86, 71}, {89, 78}, {90, 78}};

void check_features(const Module& module) {
  if (!module.version || !module.target) throw BadPtx{"a module starts with .version and .target"};
  for (auto [target, version] : FIRST_VERSIONS)
    if (module.target >= target && module.version < version)
      throw BadPtx{format("PTX %.1f has no sm_%d", module.version / 10., module.target)};
  for (auto& [spelling, target, version] : FEATURES)
    if ((module.target < target || module.version < version) &&
        strstr(module.text.c_str(), spelling))
      throw BadPtx{format("%s needs sm_%d and PTX %.1f, and the module states sm_%d and PTX %.1f",
                          spelling, target, version / 10., module.target, module.version / 10.)};
}

// Blanks comments and debugging directives, none of which ends in a semicolon.
void blank_remarks(std::string& text) {
  for (const char* start : {"//", ".loc\t", ".loc ", ".file\t", ".file "})
    for (char* at = text.data(); (at = strstr(at, start));)
      while (*at && *at != '\n') *at++ = ' ';
}

size_t closing_brace(Text text, size_t open) {
  int depth = 0;
  for (const char* at = text.data() + open; (at = strpbrk(at, "{}")); at++)
    if (!(depth += *at == '{' ? 1 : -1)) return at - text.data();
  throw BadPtx{"a brace is never closed"};
}

// Parses the list in brackets that `text` starts with, if any, and moves past it.
u32 parse_parameters(Text& text, std::vector<Parameter>& parameters) {
  u32 bytes = 0;
  if (!(text = trim(text)).starts_with('(')) return 0;
  size_t close = text.find(')');
  for (Text declaration : split(text.substr(1, close - 1), ',')) {
    Variable variable = parse_variable(declaration);
    parameters.push_back({variable.name, round_up(bytes, variable.alignment), variable.size,
                          variable.pointee_alignment});
    bytes = parameters.back().offset + variable.size;
  }
  text = trim(text.substr(close + 1));
  return bytes;
}

Dim parse_threads(Text head, Text directive) {
  size_t at = head.find(directive);
  if (at == Text::npos) return {};
  head = head.substr(at + directive.size());
  auto numbers = split(head.substr(0, head.find('.')), ',');
  Dim threads{1, 1, 1};
  for (size_t i = 0; i < numbers.size() && i < 3; i++) threads[i] = atoi(numbers[i].data());
  return threads;
}

Function parse_function(Text head, Text body) {
  Function function;
  function.body = body;
  function.entry = head.find(".entry") != Text::npos;
  Text keyword = function.entry ? ".entry" : ".func";
  head = head.substr(head.find(keyword) + keyword.size());
  parse_parameters(head, function.results);
  function.name = head.substr(0, head.find_first_of("( \t\n"));
  head.remove_prefix(function.name.size());
  function.parameter_bytes = parse_parameters(head, function.parameters);
  function.most_threads = parse_threads(head, ".maxntid");
  function.required_threads = parse_threads(head, ".reqntid");
  return function;
}

}  // namespace

Module::Module(Text source) : text(source) {
  blank_remarks(text);
  for (Text rest = trim(text); !rest.empty(); rest = trim(rest)) {
    size_t end = rest.find('\n');
    if (rest.starts_with(".version")) {
      char* dot;
      version = 10 * strtol(rest.data() + 8, &dot, 10);
      version += atoi(dot + 1);
    } else if (rest.starts_with(".target")) {
      target = atoi(rest.data() + rest.find('_') + 1);
    } else if (!rest.starts_with(".address_size")) {
      end = rest.find_first_of("{;=");
      if (end == Text::npos || rest[0] != '.')
        throw BadPtx{"cannot read `" + std::string(rest.substr(0, 60)) + "`"};
      Text head = rest.substr(0, end);
      if (rest[end] == '{') {
        size_t open = std::exchange(end, closing_brace(rest, end));
        if (!head.starts_with(".section")) {
          Function function = parse_function(head, rest.substr(open + 1, end - open - 1));
          if (!functions.emplace(function.name, function).second)
            throw BadPtx{std::string(function.name) + " is defined twice"};
        }
      } else if (head.find(".func") == Text::npos && !head.starts_with(".pragma")) {
        end = rest.find(';');
        Variable variable = parse_variable(rest.substr(0, end));
        variables[variable.name] = variable;
      }
    }
    rest = end == Text::npos ? Text() : rest.substr(end + 1);
  }
  check_features(*this);
  u32 most = version >= 81 ? 32764 : 4352;
  for (auto& [name, function] : functions)
    if (function.parameter_bytes > most)
      throw BadPtx{format("%s has %u bytes of parameters, and the limit is %u",
                          std::string(name).c_str(), function.parameter_bytes, most)};
}
