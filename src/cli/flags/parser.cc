#include "cli/flags/parser.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>

#include "base/errors.h"

namespace waybill {
namespace {

// Spells each known flag with hyphens, and leaves every other argument as it is.
std::vector<std::string> WithHyphens(std::vector<std::string> arguments, CLI::App& program) {
  const CLI::App* command =
      arguments.empty() ? nullptr : program.get_subcommand_no_throw(arguments[0]);
  if (command != nullptr && arguments.size() > 1 && !command->get_subcommands({}).empty()) {
    command = command->get_subcommand_no_throw(arguments[1]);
  }
  for (std::string& argument : arguments) {
    if (command == nullptr || argument == "--") break;
    if (!argument.starts_with("--")) continue;
    std::string name = argument.substr(0, argument.find('='));
    std::ranges::replace(name, '_', '-');
    if (command->get_option_no_throw(name) != nullptr) argument.replace(0, name.size(), name);
  }
  return arguments;
}

// CLI11 takes [[aabb]] for an escaped [ab], so text of that form must be escaped itself.
std::vector<std::string> Escaped(std::vector<std::string> arguments) {
  for (std::string& argument : arguments) {
    if (!argument.starts_with("[[") || !argument.ends_with("]]")) continue;
    std::string doubled;
    for (const char c : argument) doubled.append(2, c);
    argument = std::move(doubled);
  }
  return arguments;
}

// Names only the first: what follows an unknown flag may be its value, and secret.
void RefuseLeftovers(const CLI::App& program) {
  for (const std::string& argument : program.remaining(/*recurse=*/true)) {
    if (argument == "--") continue;
    const bool is_flag = argument.starts_with('-');
    const std::vector<CLI::App*> commands = program.get_subcommands();
    throw ConfigError(fmt::format("{} {:?}; see `waybill {}--help`",
                                  is_flag ? "unknown flag" : "unexpected argument",
                                  is_flag ? argument.substr(0, argument.find('=')) : argument,
                                  commands.empty() ? "" : commands[0]->get_name() + " "));
  }
}

}  // namespace

Flag Flag::Between(uint64_t least, uint64_t most) const {
  const auto check = [=](std::string& text) -> std::string {
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || value < least || value > most) {
      return fmt::format("{:?} is not a whole number from {} to {}", text, least, most);
    }
    text = std::to_string(value);  // CLI11 would read 010 as octal.
    return "";
  };
  return Flag(option_->transform(CLI::Validator(check, "")));
}

Flag Flag::OneOf(const std::vector<std::string>& words) const {
  return Flag(option_->transform(CLI::IsMember(words, CLI::ignore_case).description("")));
}

Flag Flag::Check(std::function<std::string(const std::string&)> fault) const {
  return Flag(option_->check(std::move(fault)));
}

Flag Flag::Required() const { return Flag(option_->required()); }
Flag Flag::Needs(Flag other) const { return Flag(option_->needs(other.option_)); }
Flag Flag::Excludes(Flag other) const { return Flag(option_->excludes(other.option_)); }
Flag Flag::OrEnvironment(const std::string& variable) const {
  return Flag(option_->envname(variable));
}

Flag Flag::ShowDefault(const std::optional<std::string>& text) const {
  return Flag(text ? option_->default_str(*text) : option_->capture_default_str());
}

Flag Flag::ShowType(const std::string& name) const { return Flag(option_->type_name(name)); }
bool Flag::given() const { return !option_->empty(); }

Flags Flags::AddCommand(const std::string& name, const std::string& help) const {
  return Flags(app_->add_subcommand(name, help)->usage("")->allow_non_standard_option_names());
}

void Flags::Describe(const std::string& usage, const std::string& examples) const {
  app_->usage(usage)->footer(examples);
}

void Flags::ListUnder(const std::string& heading) const { app_->group(heading); }
void Flags::StartGroup(const std::string& heading) const {
  app_->option_defaults()->group(heading);
}

Flag Flags::Add(const std::string& names, Target target, const std::string& help) const {
  CLI::Option* option =
      std::visit([&](auto* value) { return app_->add_option(names, *value, help); }, target);
  if (std::holds_alternative<std::vector<int>*>(target) ||
      std::holds_alternative<std::vector<std::string>*>(target)) {
    option->delimiter(',')->allow_extra_args(false)->take_all();
  }
  return Flag(option);
}

Flag Flags::AddText(const std::string& names, const std::function<void(const std::string&)>& take,
                    const std::string& help) const {
  return Flag(app_->add_option_function<std::string>(names, take, help));
}

Flag Flags::AddSwitch(const std::string& names, bool* target, const std::string& help) const {
  const bool has_opposite = names.find('!') != std::string::npos;  // Which =false would muddle.
  return Flag(app_->add_flag(names, *target, help)->disable_flag_override(has_opposite));
}

Flag Flags::AddAction(const std::string& names, std::function<void()> act,
                      const std::string& help) const {
  return Flag(app_->add_flag_callback(names, std::move(act), help));
}

void Flags::AddWords(const std::string& name, const std::vector<std::string>& words,
                     const std::function<void(size_t)>& choose, const std::string& help) const {
  const std::string all = fmt::to_string(fmt::join(words, ", "));
  const auto take = [=](const std::string& word) {
    const auto chosen = std::ranges::find(words, word);
    if (chosen == words.end()) {
      throw ConfigError(fmt::format("{} is {:?}; use one of {}", name, word, all));
    }
    choose(chosen - words.begin());
  };
  AddText(name, take, help + ": " + all).ShowDefault(words.front());
}

Flag Flags::Find(const std::string& name) const { return Flag(app_->get_option(name)); }
void Flags::Remove(const std::string& name) const { app_->remove_option(app_->get_option(name)); }

void Flags::OnStart(std::function<void()> act) const {
  app_->preparse_callback([act = std::move(act)](size_t /*arguments*/) { act(); });
}

void Flags::OnEnd(std::function<void()> act) const { app_->callback(std::move(act)); }
bool Flags::has_command() const { return !app_->get_subcommands().empty(); }

Parser::Parser(const std::string& program, const std::string& help)
    : program_(std::make_unique<CLI::App>(help, program)) {
  program_->require_subcommand(0, 1)->allow_extras();
  program_->option_defaults()->take_last();
  program_->set_version_flag("--version", "", "Prints the version and the back ends");
  CLI::FormatterBase& layout = *program_->get_formatter();
  layout.column_width(36);
  layout.right_column_width(64);
  layout.long_option_alignment_ratio(0.18F);
  layout.enable_default_flag_values(false);
  layout.enable_footer_formatting(false);
}

Parser::~Parser() = default;

Parser::Outcome Parser::Parse(const std::vector<std::string>& arguments) {
  try {
    std::vector<std::string> reversed = Escaped(WithHyphens(arguments, *program_));
    std::ranges::reverse(reversed);
    program_->parse(reversed);
  } catch (const CLI::CallForHelp&) {
    return Outcome::kHelp;
  } catch (const CLI::CallForVersion&) {
    return Outcome::kVersion;
  } catch (const CLI::ParseError& error) {
    RefuseLeftovers(*program_);
    throw ConfigError(error.what());
  }
  RefuseLeftovers(*program_);
  return Outcome::kRun;
}

std::string Parser::Help() const { return program_->help(); }

}  // namespace waybill
