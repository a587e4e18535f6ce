#include "harness/support/secrets.hpp"

#include <gmock/gmock.h>

#include "harness/support/text.hpp"

namespace isograd {
namespace {

std::string hidden(const std::string& command, const std::map<std::string, std::string>& variables = {}) {
  const Strings words = split_words(command).value_or(Strings{});
  return Secrets(words, variables).shell_command(words);
}

TEST(Secrets, AreHiddenWhereverACommandHasThem) {
  for (const char* command :
       {"--hf_token DUMMY123", "--hub-token=DUMMY123", "--apiKey DUMMY123", "wandb.api_key=DUMMY123",
        "--password DUMMY", "--password=DUMMY", "--password 'DUMMY one, two'", "--secret=DUMMY,DUMMY&",
        "--db postgres://me:DUMMY@host/db", "--launcher 'srun --export=A=1,HF_TOKEN=DUMMY123,B=2'",
        "--launcher 'ssh x env GH_TOKEN=DUMMY mpirun'", "--baseline-args='--token DUMMY --batch 8'",
        "--data 'https://host/x?a=1&sig=DUMMY123'", R"(--config '{"token": "DUMMY123", "n": 1}')",
        "-H 'Authorization: Bearer DUMMY123'", "hf_DUMMY0123456789abcdef"}) {
    EXPECT_THAT(hidden(command), testing::Not(testing::HasSubstr("DUMMY"))) << command;
  }
}

TEST(Secrets, ACommandNamesTheVariableSoThatItStillRuns) {
  EXPECT_EQ(hidden("x --login=DUMMY123 'a b'", {{"MY_SECRET", "DUMMY123"}}), R"(x --login="$MY_SECRET" 'a b')");
  EXPECT_EQ(hidden("--password 42 --seed 42"), R"(--password "$PASSWORD" --seed 42)");
}

TEST(Secrets, OtherTokensAndKeysStay) {
  const std::string command =
      "--tokenizer gpt2-large --max_tokens 100000 --pad_token endoftext --text_key content --key_dim 64 "
      "--use_auth_token True --token --lr 0.1 --out hf_model_of_the_second_experiment tokens=train.bin sk-learn";
  EXPECT_EQ(hidden(command, {{"TOKENIZERS_PARALLELISM", "content"}, {"SSH_AUTH_SOCK", "endoftext"}}), command);
}

TEST(Json, SkippedValuesComeOutEmptyAndDepthHasALimit) {
  constexpr std::array<std::string_view, 1> skipped = {"a"};
  EXPECT_EQ(parse_json(R"({"a" : [{"x": "]\"["}], "b": ["a", [1]], "c": {"a": {"d": 1}}, "d": {"a": 2}})", skipped),
            Json::parse(R"({"a": [], "b": ["a", [1]], "c": {"a": {}}, "d": {"a": 2}})"));
  EXPECT_THROW(parse_json(R"({"a": [1, )", skipped), std::runtime_error);
  EXPECT_THROW(parse_json(std::string(65, '[') + std::string(65, ']')), std::runtime_error);
}

}  // namespace
}  // namespace isograd
