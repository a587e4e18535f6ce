#include "harness/support/secrets.hpp"

#include "harness/support/system.hpp"
#include "harness/support/text.hpp"

namespace isograd {
namespace {

constexpr size_t shortest_alone = 6;

bool is_alphanumeric(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0; }

/// "hf", "token" of "--hf_token" and of "hfToken".
Strings words_of(const std::string& name) {
  Strings words(1);
  for (size_t i = 0; i < name.size(); ++i) {
    const bool is_hump = i > 0 && std::isupper(name[i] & 127) != 0 && std::islower(name[i - 1] & 127) != 0;
    if (!is_alphanumeric(name[i]) || is_hump) words.emplace_back();
    if (is_alphanumeric(name[i])) words.back() += lower(name.substr(i, 1));
  }
  std::erase(words, "");
  return words;
}

/// Training scripts are full of tokens and keys that are none: --tokenizer, --pad_token, --max_tokens, --text_key.
bool names_a_secret(const std::string& name) {
  Strings words = words_of(name);
  if (words.size() > 1 && (words.back() == "id" || words.back() == "value") && words.end()[-2] == "key")
    words.pop_back();
  if (words.empty()) return false;
  const std::string& last = words.back();
  const std::string before = words.size() > 1 ? words.end()[-2] : "";
  if (last == "token") {
    constexpr std::array of_text = {"pad",         "eos",     "bos",   "eot",   "eod",  "unk",        "sep",
                                    "cls",         "mask",    "per",   "start", "stop", "end",        "next",
                                    "placeholder", "special", "image", "class", "max",  "initializer"};
    return !contains(of_text, before);
  }
  if (last == "key") {
    constexpr std::array of_access = {"",        "api",     "access", "secret", "private", "auth",
                                      "license", "account", "app",    "client", "master",  "service",
                                      "wandb",   "openai",  "comet",  "hf",     "aws",     "azure"};
    return contains(of_access, before);
  }
  const auto ends_it = [&](const char* word) { return last.ends_with(word); };
  return std::ranges::any_of(
             std::array{"token", "secret", "password", "passwd", "passphrase", "apikey", "accesskey", "secretkey"},
             ends_it) ||
         contains(std::array{"credential", "credentials", "authorization", "auth", "jwt", "pat", "sig"}, last) ||
         (last == "pass" && contains(std::array{"", "db", "user", "proxy", "smtp"}, before));
}

std::string variable_for(const std::string& option) {
  std::string name = join(words_of(option), "_");
  for (char& c : name) c = static_cast<char>(std::toupper(c));
  return name.empty() || std::isdigit(name[0]) != 0 ? "SECRET" : name;
}

/// Such as --use_auth_token True.
bool is_switch(const std::string& value) {
  return contains(std::array{"", "true", "false", "none", "null", "yes", "no", "on", "off", "0", "1"}, lower(value));
}

}  // namespace

Secrets::Secrets(const Strings& arguments, const std::map<std::string, std::string>& variables) {
  for (const auto& [name, value] : variables) {
    if (names_a_secret(name) && value.size() >= shortest_alone) add(value, name);
    if (value.find("://") != std::string::npos) find_by_shape(value);
  }
  find_in(arguments);
  // One may hold another.
  std::ranges::stable_sort(secrets_, std::greater(), [](const Secret& secret) { return secret.value.size(); });
}

const Secrets& Secrets::own() {
  static const Secrets secrets(split(read_file("/proc/self/cmdline"), '\0'), all_variables());
  return secrets;
}

void Secrets::add(const std::string& value, const std::string& option) {
  const bool stands_alone = value.size() >= shortest_alone;
  if (is_switch(value) || (stands_alone && std::ranges::count(secrets_, value, &Secret::value) > 0)) return;
  secrets_.push_back({value, variable_for(option), stands_alone ? "" : option});
}

void Secrets::find_in(const Strings& words) {
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const bool leads = word.starts_with('-') || word.ends_with(':') || lower(word) == "bearer";
    if (leads && i + 1 < words.size() && !words[i + 1].starts_with("--") && word.find('=') == std::string::npos &&
        (names_a_secret(word) || lower(word) == "bearer") &&
        !contains(std::array{"bearer", "basic"}, lower(words[i + 1])))
      add(words[i + 1], word);
    const size_t equals = word.find('=');
    if (equals < word.find(' ') && word.starts_with('-') && names_a_secret(word.substr(0, equals)))
      add(word.substr(equals + 1), word.substr(0, equals));
    find_by_shape(word);
    // A command within a command, as --launcher has, or JSON.
    const std::string inner = word.starts_with('-') && equals < word.find(' ') ? word.substr(equals + 1) : word;
    if (const Strings more = split_words(inner).value_or(split(inner, ' ')); more.size() > 1) find_in(more);
  }
}

/// NAME=VALUE and "name":"value", also among others.
void Secrets::find_in_pairs(const std::string& word) {
  constexpr const char* ends = " \t\n,;&\"'}";
  for (size_t at = word.find_first_of("=:"); at != std::string::npos; at = word.find_first_of("=:", at + 1)) {
    const size_t end = word.find_last_not_of("\"' ", at - 1) + 1;
    const size_t begin = end == 0 ? 0 : word.find_last_of(" \t\n,;&?\"'{=/", end - 1) + 1;
    const size_t value = word.find_first_not_of("\"' ", at + 1);
    if (at == 0 || value == std::string::npos || (word[at] == ':' && end == at)) continue;
    const std::string name = word.substr(begin, end - begin);
    const size_t length =
        word.find_first_of(value > at + 1 && word[value - 1] != ' ' ? word.substr(value - 1, 1) : ends, value) - value;
    if (names_a_secret(name)) add(word.substr(value, length), name);
  }
}

/// The password in a URL, or a user's name that stands for one.
void Secrets::find_in_urls(const std::string& word) {
  for (size_t at = word.find("://"); at != std::string::npos; at = word.find("://", at + 1)) {
    const std::string place = word.substr(at + 3, word.find_first_of("/ ", at + 3) - at - 3);
    const size_t user = place.rfind('@');
    const size_t colon = place.find(':');
    if (user != std::string::npos && colon < user && user > colon + 1)
      secrets_.push_back({place.substr(colon + 1, user - colon - 1), "URL_PASSWORD",
                          user - colon > shortest_alone ? "" : place.substr(0, colon + 1)});
    if (user != std::string::npos && colon > user && user >= 20) add(place.substr(0, user), "url-token");
  }
}

void Secrets::find_by_shape(const std::string& word) {
  find_in_pairs(word);
  find_in_urls(word);
  // Tokens of Hugging Face, GitHub, GitLab, OpenAI, AWS, Slack and Weights & Biases say what they are.
  for (const std::string_view start :
       {"hf_", "ghp_", "gho_", "ghs_", "github_pat_", "glpat-", "sk-", "AKIA", "xoxb-", "wandb_v1_"}) {
    for (size_t at = word.find(start); at != std::string::npos; at = word.find(start, at + 1)) {
      const auto tail = word.begin() + static_cast<std::ptrdiff_t>(at + start.size());
      const auto end =
          std::find_if(tail, word.end(), [](char c) { return !is_alphanumeric(c) && c != '_' && c != '-'; });
      const auto longest =
          std::ranges::max(split(join(split(std::string(tail, end), '_'), "-"), '-'), {}, &std::string::size);
      if ((at == 0 || !is_alphanumeric(word[at - 1])) && longest.size() >= 16)
        add(std::string(start) + std::string(tail, end), start == "hf_" ? "hf-token" : "access-token");
    }
  }
}

Strings Secrets::cut(std::string_view text, std::string_view before) const {
  Strings parts(1);
  for (size_t at = 0; at < text.size();) {
    const auto is_here = [&](const Secret& secret) {
      if (!text.substr(at).starts_with(secret.value)) return false;
      if (secret.option.empty()) return true;
      std::string_view lead = at == 0 ? before : text.substr(0, at);
      if (lead.ends_with(secret.option)) return at == 0 || secret.option.ends_with(':');
      lead = lead.substr(0, lead.find_last_not_of(" =:\"',") + 1);
      return lead.ends_with(secret.option);
    };
    const auto secret = std::ranges::find_if(secrets_, is_here);
    if (secret == secrets_.end()) {
      parts.back() += text[at++];
    } else {
      append(parts, {secret->name, ""});
      at += secret->value.size();
    }
  }
  return parts;
}

std::string Secrets::hide(std::string_view text) const {
  Json json = text;
  hide_in(json);
  return json.get<std::string>();
}

void Secrets::hide_in(Json& json) const {
  const auto hide_one = [&](Json& item, std::string_view before) {
    Strings parts = cut(item.get_ref<const std::string&>(), before);
    for (size_t i = 1; i < parts.size(); i += 2) parts[i].insert(0, "$");
    item = join(parts, "");
  };
  if (json.is_string()) hide_one(json, "");
  if (!json.is_structured()) return;
  std::string before;
  for (Json& item : json) {
    const std::string own = item.is_string() && json.is_array() ? item.get<std::string>() : "";
    item.is_string() ? hide_one(item, before) : hide_in(item);
    before = own;
  }
}

std::string Secrets::shell_command(const Strings& words) const {
  Strings written;
  for (size_t i = 0; i < words.size(); ++i) {
    const Strings parts = cut(words[i], i == 0 ? "" : words[i - 1]);
    std::string& word = written.emplace_back();
    for (size_t part = 0; part < parts.size(); ++part) {
      if (part % 2 == 1) word += fmt::format(R"("${}")", parts[part]);
      if (part % 2 == 0 && (parts.size() == 1 || !parts[part].empty())) word += shell_word(parts[part]);
    }
  }
  return join(written, " ");
}

}  // namespace isograd
