// What waybill's commands need of a command-line parser. CLI11 does the work, and is slow to
// compile, so parser.cc alone includes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace waybill {

// A handle to one flag or positional argument, valid as long as its parser.
class Flag {
 public:
  explicit Flag(CLI::Option* option) : option_(option) {}

  // Takes only decimal whole numbers in that range.
  Flag Between(uint64_t least, uint64_t most = std::numeric_limits<int>::max()) const;
  // Takes only those words, in any case.
  Flag OneOf(const std::vector<std::string>& words) const;
  // `fault` says what is wrong with a value, or nothing.
  Flag Check(std::function<std::string(const std::string&)> fault) const;
  Flag Required() const;
  Flag Needs(Flag other) const;
  Flag Excludes(Flag other) const;
  Flag OrEnvironment(const std::string& variable) const;

  // For the help. Without `text`, the default is the target's present value.
  Flag ShowDefault(const std::optional<std::string>& text = std::nullopt) const;
  Flag ShowType(const std::string& name) const;

  bool given() const;

 private:
  CLI::Option* option_;
};

// A handle to one command. Flags' `names` have commas between them, and one without a hyphen is
// positional. Targets must outlive the parsing, and callbacks may throw ConfigError.
class Flags {
 public:
  // A list is one argument, with commas between its items.
  using Target =
      std::variant<int*, uint64_t*, float*, double*, std::string*, std::optional<int>*,
                   std::optional<int64_t>*, std::optional<uint64_t>*, std::optional<float>*,
                   std::optional<std::string>*, std::vector<int>*, std::vector<std::string>*>;

  explicit Flags(CLI::App* app) : app_(app) {}

  Flags AddCommand(const std::string& name, const std::string& help) const;
  // Commands that are added to this one later show its examples too.
  void Describe(const std::string& usage, const std::string& examples) const;
  // Names the heading under which the program's help lists this command.
  void ListUnder(const std::string& heading) const;
  // Names the heading of the flags that are added next. An empty one hides them.
  void StartGroup(const std::string& heading) const;

  Flag Add(const std::string& names, Target target, const std::string& help) const;
  Flag AddText(const std::string& names, const std::function<void(const std::string&)>& take,
               const std::string& help) const;
  // Takes no value. A name that starts with ! turns it off.
  Flag AddSwitch(const std::string& names, bool* target, const std::string& help) const;
  Flag AddAction(const std::string& names, std::function<void()> act,
                 const std::string& help) const;

  // The first choice is the default.
  template <class Value>
  void AddChoice(const std::string& name, Value* target,
                 const std::vector<std::pair<std::string, Value>>& choices,
                 const std::string& help) const {
    std::vector<std::string> words;
    words.reserve(choices.size());
    for (const auto& choice : choices) words.push_back(choice.first);
    AddWords(name, words, [=](size_t index) { *target = choices[index].second; }, help);
  }

  Flag Find(const std::string& name) const;
  void Remove(const std::string& name) const;

  // If this command is given, they run before and after its flags are read.
  void OnStart(std::function<void()> act) const;
  void OnEnd(std::function<void()> act) const;
  // Whether one of this command's own commands was given.
  bool has_command() const;

 private:
  void AddWords(const std::string& name, const std::vector<std::string>& words,
                const std::function<void(size_t)>& choose, const std::string& help) const;

  CLI::App* app_;
};

class Parser {
 public:
  Parser(const std::string& program, const std::string& help);
  ~Parser();

  Flags flags() const { return Flags(program_.get()); }

  enum class Outcome : uint8_t { kRun, kHelp, kVersion };

  // `arguments` leave out the program's name. In a flag's name, _ equals -. Throws ConfigError.
  Outcome Parse(const std::vector<std::string>& arguments);
  // Of the command that was given.
  std::string Help() const;

 private:
  std::unique_ptr<CLI::App> program_;
};

}  // namespace waybill
