// Reads a function's body: scopes, declarations, labels, operands and calls, which are inlined.
#include "decoder.h"

namespace {

auto& opcodes() {
  static std::unordered_map<Text, void (*)(Decoder&)> table;
  return table;
}

// Stands for the start of dynamic shared memory, which is known once the static part is.
constexpr u64 DYNAMIC_SHARED = 0x8000'0000'd15a'0000;

}  // namespace

Opcodes::Opcodes(std::initializer_list<std::pair<Text, void (*)(Decoder&)>> rows) {
  opcodes().insert(rows.begin(), rows.end());
}

Resources resources(const Module& module, Function& function) {
  if (!function.decoded) {
    auto kernel = std::make_shared<Kernel>();
    Decoder(module, function, *kernel);
    function.decoded = kernel;
  }
  return {function.decoded->shared_bytes, function.decoded->local_bytes};
}

Decoder::Decoder(const Module& module, const Function& function, Kernel& kernel)
    : module_(module), kernel_(kernel), scopes_(1) {
  for (Text name : SPECIALS) scopes_[0][name] = {Symbol::single, temporary(false)};
  scopes_[0]["%carry"] = {Symbol::single, temporary(false)};
  for (auto& parameter : function.parameters)
    scopes_[0][parameter.name] = {Symbol::parameter, {}, parameter.offset};
  body(function);
  guard_ = {};
  emit(nullptr, {}, {}).flow = Flow::exit;
  if (kernel.shared_bytes > 48 << 10) throw BadPtx{"static shared memory exceeds 48 KiB"};
  kernel.shared_bytes = round_up(kernel.shared_bytes, 16);
  kernel.local_bytes = round_up(kernel.local_bytes, 16);
  for (auto& [key, operand] : constants_) {
    if (key.first != DYNAMIC_SHARED) continue;
    u8* at = reinterpret_cast<u8*>(kernel.constants.data()) + operand.at;
    if (operand.wide) std::fill_n(reinterpret_cast<u64*>(at), LANES, kernel.shared_bytes);
    else std::fill_n(reinterpret_cast<u32*>(at), LANES, kernel.shared_bytes);
  }
  lay_out(kernel, registers_);
}

void Decoder::body(const Function& function) {
  Frame frame{function.entry};
  Text label;
  scopes_.emplace_back();
  for (Text rest = trim(function.body); !rest.empty(); rest = trim(rest)) {
    size_t end = 0;
    while (end < rest.size() && (isalnum(rest[end]) || rest[end] == '_' || rest[end] == '$')) end++;
    if (rest[0] == '{') scopes_.emplace_back();
    else if (rest[0] == '}') scopes_.pop_back();
    else if (end < rest.size() && rest[end] == ':')
      frame.labels[label = rest.substr(0, end)] = kernel_.code.size();
    else {
      text_ = rest.substr(0, end = rest.find(';'));
      require(end != Text::npos);
      if (text_.starts_with(".branchtargets"))
        frame.tables[label] = split(text_.substr(text_.find_first_of(" \t\n")), ',');
      else if (rest[0] == '.') declare(text_);
      else if (end) statement(text_, frame);
    }
    rest.remove_prefix(end + 1);
  }
  scopes_.pop_back();
  frame.labels[""] = kernel_.code.size();
  for (auto [index, target] : frame.branches) {
    if (!frame.labels.count(target)) throw BadPtx{"there is no label " + std::string(target)};
    kernel_.code[index].offset = frame.labels[target];
  }
}

void Decoder::declare(Text text) {
  if (text.starts_with(".pragma")) return;
  if (!text.starts_with(".reg")) {
    Variable variable = parse_variable(text);
    scopes_.back()[variable.name] = place(variable);
    return;
  }
  text = trim(text.substr(4));
  size_t space = text.find_first_of(" \t");
  Type type = type_named(text.substr(1, space - 1));
  require(type.kind);
  for (Text name : split(text.substr(space), ',')) {
    size_t angle = name.find('<');
    u64 count = angle == Text::npos ? 1 : atoi(name.data() + angle + 1);
    auto kind = angle == Text::npos ? Symbol::single : Symbol::range;
    scopes_.back()[name.substr(0, angle)] = {kind, temporary(type.bits == 64), count};
    registers_ += count;
  }
}

// A callee's parameters are kept in local memory.
Decoder::Symbol Decoder::place(const Variable& variable) {
  if (variable.space == "global" || variable.space == "const")
    return {Symbol::address, {}, variable.address};
  if (variable.external) return {Symbol::address, {}, DYNAMIC_SHARED};
  u32& used = variable.space == "shared" ? kernel_.shared_bytes : kernel_.local_bytes;
  u32 offset = round_up(used, variable.alignment);
  used = offset + variable.size;
  return {Symbol::address, {}, offset};
}

Decoder::Symbol* Decoder::find(Text name) {
  for (size_t i = scopes_.size(); i--;)
    if (auto found = scopes_[i].find(name); found != scopes_[i].end()) return &found->second;
  auto variable = module_.variables.find(name);
  return variable == module_.variables.end() ? nullptr
                                             : &(scopes_[0][name] = place(variable->second));
}

void Decoder::statement(Text text, Frame& frame) {
  auto word = [&] {
    size_t end = 0;
    while (end < text.size() && u8(text[end]) > ' ') end++;
    Text first = text.substr(0, end);
    text = trim(text.substr(end));
    return first;
  };
  guard_ = {};
  first_ = true;
  if (text[0] == '@') {
    negated_ = text[1] == '!';
    guard_ = value(word().substr(1 + negated_), PRED);
  }
  modifiers_ = split(word(), '.');
  arguments_ = split(text, ',');
  opcode = modifiers_[0];
  modifiers_.erase(modifiers_.begin());
  if (opcode == "exit" || (opcode == "ret" && frame.entry)) {
    emit(nullptr, {}, {}).flow = Flow::exit;
  } else if (opcode == "bra" || opcode == "ret") {
    take("uni");
    frame.branches.emplace_back(kernel_.code.size(), opcode == "bra" ? argument(0) : "");
    emit(nullptr, {}, {}).flow = Flow::branch;
  } else if (opcode == "brx") {
    jump_table(frame);
  } else if (opcode == "call") {
    take("uni");
    call();
  } else {
    auto row = opcodes().find(opcode);
    require(row != opcodes().end());
    row->second(*this);
  }
  require(modifiers_.empty());
}

// Becomes a test and a branch for each target.
void Decoder::jump_table(Frame& frame) {
  take("uni");
  require(take("idx") && !guard_.present && frame.tables.count(argument(1)));
  u32 index = 0;
  for (Text label : frame.tables[argument(1)]) {
    Operand chosen = temporary(false);
    emit(lanewise([](u32 a, u32 b) { return u32(a == b); }), {chosen},
         {in(0, B32), constant(index++, false)});
    frame.branches.emplace_back(kernel_.code.size(), label);
    Instruction& branch = emit(nullptr, {}, {});
    branch.flow = Flow::branch;
    branch.guard = chosen;
    branch.negated = false;
  }
}

void Decoder::call() {
  bool returns = argument(0)[0] == '(';
  auto callee = module_.functions.find(argument(returns));
  require(callee != module_.functions.end() && !guard_.present && scopes_.size() < 64);
  Scope bound;
  auto bind = [&](const std::vector<Parameter>& parameters, size_t index) {
    for (size_t i = 0; i < parameters.size(); i++) {
      auto names = parts(index);
      require(i < names.size() && find(names[i]));
      bound[parameters[i].name] = *find(names[i]);
    }
  };
  bind(callee->second.results, 0);
  bind(callee->second.parameters, returns + 1);
  scopes_.push_back(bound);
  body(callee->second);
  scopes_.pop_back();
}

void Decoder::require(bool condition) const {
  if (!condition)
    throw BadPtx{"`" + std::string(text_) +
                 "` is wrong, or unknown to the stand-in (see tests/support/cuda/ptx)"};
}

bool Decoder::take(Text modifier) {
  auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Decoder::choose(std::initializer_list<Text> modifiers) {
  for (auto& modifier : modifiers)
    if (take(modifier)) return &modifier - modifiers.begin();
  return -1;
}

Type Decoder::type() {
  for (Text modifier : modifiers_)
    if (Type type = type_named(modifier); type.kind && take(modifier)) return type;
  require(false);
  return {};
}

Text Decoder::argument(size_t index) const {
  require(index < arguments_.size());
  return arguments_[index];
}

std::vector<Text> Decoder::parts(size_t index) const {
  Text text = argument(index);
  return text[0] == '{' || text[0] == '(' ? split(text.substr(1, text.size() - 2), ',')
                                          : split(text, '|');
}

s64 Decoder::number(Text text) const {
  char* end;
  u64 value = strtoull(text.data(), &end, 0);
  require(end + (*end == 'U') == text.data() + text.size());
  return value;
}

Operand Decoder::value(Text text, Type type) {
  bool wide = type.bits == 64;
  if (text[0] == '{') return value(trim(text.substr(1, text.size() - 2)), type);
  if (text == "_") return temporary(wide);
  if (text == "WARP_SZ") return constant(LANES, wide);
  if (text[0] == '!') {
    Operand inverse = temporary(false);
    emit(lanewise([](u32 a) { return a ^ 1; }), {inverse}, {value(text.substr(1), type)});
    return inverse;
  }
  if (isdigit(text[0]) || text[0] == '-') {
    char form = text.size() > 2 && text[0] == '0' ? tolower(text[1]) : 0;
    if (form == 'f' || form == 'd') {
      u64 bits = strtoull(text.data() + 2, nullptr, 16);
      if (form == 'd' && type == F32) bits = to_bits(float(from_bits<double>(bits)));
      if (form == 'f' && type == F64) bits = to_bits(double(from_bits<float>(bits)));
      return constant(bits, wide);
    }
    if (type.kind == 'f')
      return constant(rounded(strtod(text.data(), nullptr), type, NEAREST), wide);
    return constant(type == PRED ? number(text) != 0 : number(text), wide);
  }
  size_t stem = text.size();
  while (isdigit(text[stem - 1])) stem--;
  Symbol* range = stem < text.size() ? find(text.substr(0, stem)) : nullptr;
  if (range && range->kind == Symbol::range && u64(atoi(text.data() + stem)) < range->value) {
    Operand operand = range->operand;
    operand.at += atoi(text.data() + stem);
    return operand;
  }
  Symbol* symbol = find(text);
  require(symbol && (symbol->kind == Symbol::single || symbol->kind == Symbol::address));
  return symbol->kind == Symbol::single ? symbol->operand : constant(symbol->value, wide);
}

static std::pair<Text, Text> base_and_offset(Text address) {
  address = address.substr(1, address.size() - 2);
  size_t plus = address.find('+');
  return {trim(address.substr(0, plus)), plus == Text::npos ? "0" : trim(address.substr(plus + 1))};
}

std::pair<Operand, s64> Decoder::address(size_t index) {
  require(argument(index)[0] == '[');
  auto [base, offset] = base_and_offset(argument(index));
  return {value(base, B64), number(offset)};
}

s64 Decoder::kernel_parameter(size_t index) {
  auto [base, offset] = base_and_offset(argument(index));
  Symbol* symbol = find(base);
  require(symbol);
  return symbol->kind == Symbol::parameter ? symbol->value + number(offset) : -1;
}

Operand Decoder::constant(u64 bits, bool wide) {
  Operand& operand = constants_[{bits, wide}];
  if (operand.present) return operand;
  auto& pool = kernel_.constants;
  operand = {u32(pool.size() * sizeof(Slot)), true, wide, true};
  pool.resize(pool.size() + 1 + wide);
  if (wide) std::fill_n(reinterpret_cast<u64*>(&pool.back() - 1), LANES, bits);
  else std::fill_n(pool.back().lanes, LANES, bits);
  return operand;
}

Operand Decoder::temporary(bool wide) { return {registers_++, false, wide, true}; }

Instruction& Decoder::emit(Handler run, const std::vector<Operand>& outputs,
                           const std::vector<Operand>& inputs) {
  Instruction& instruction = kernel_.code.emplace_back();
  require(outputs.size() + inputs.size() <= std::size(instruction.operands));
  for (Operand output : outputs) require(!output.constant);
  instruction.run = run;
  instruction.guard = guard_;
  instruction.negated = negated_;
  instruction.counted = std::exchange(first_, false);
  instruction.text = text_;
  instruction.outputs = outputs.size();
  instruction.count = outputs.size() + inputs.size();
  std::copy(inputs.begin(), inputs.end(),
            std::copy(outputs.begin(), outputs.end(), instruction.operands));
  return instruction;
}

Instruction& Decoder::simple(Handler run, std::initializer_list<Type> types) {
  require(run && arguments() == types.size() + 1);
  std::vector<Operand> inputs;
  inputs.reserve(types.size());
  for (Type type : types) {
    inputs.push_back(in(inputs.size() + 1, type));
    require(inputs.back().wide == (type.bits == 64));
  }
  return emit(run, {out(0)}, inputs);
}
