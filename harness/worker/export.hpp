#pragma once

#include <iosfwd>

namespace isograd {

/// Gives another engine what it needs in order to train a case. Each request is a line of JSON with the case's
/// `config`.
/// - With `trace`, a folder, it writes the files of docs/trace.md there, and answers "done" or "disk-full" on a line.
///   `"weights": false` leaves out weights.safetensors.
/// - With `parameter`, `offset` and `extent`, it answers "done" on a line, and then that block's first values in fp32.
void serve_exports(std::istream& requests, std::ostream& answers);

}  // namespace isograd
