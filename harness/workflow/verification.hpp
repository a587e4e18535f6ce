#pragma once

#include "harness/workflow/driver.hpp"

namespace isograd {

/// The findings that a user can accept.
Strings meant_differences();

/// A script's result with no verdict yet. Throws UsageError.
CaseResult describe_script(const Script& script, const Request& request);

/// Makes the parallel run, and then reference runs for as long as the judge asks for more. `say` gets each stage.
void verify_script(Driver& driver, const Script& script, CaseResult& result,
                   const std::function<void(const std::string&)>& say);

}  // namespace isograd
