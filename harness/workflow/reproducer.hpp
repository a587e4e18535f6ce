#pragma once

#include "harness/workflow/driver.hpp"

namespace isograd {

/// Has the case's engine write a script that needs no isograd, and run it on the case's ranks. `found` gets the script
/// only if it shows the fault, and the script of a control does not.
void write_reproducer(Driver& driver, const Case& c, const std::vector<std::pair<std::string, Case>>& controls,
                      ShrinkResult& found);

}  // namespace isograd
