#pragma once

#include "harness/judge/judge.hpp"
#include "harness/judge/reference/reference.hpp"

namespace isograd::judge::model {

/// For the trace of a case: isograd's own model, in fp64 and in the subject's precision.
std::unique_ptr<Reference> make_reference(const fs::path& folder, const trace::Header& header,
                                          const Workplace& workplace);

}  // namespace isograd::judge::model
