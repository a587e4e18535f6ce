#pragma once

namespace isograd {

/// From now on, a descendant whose parent ends becomes this process's child, whatever session it has moved to.
void adopt_orphans();

/// Kills those, and in turn their children, and waits until they are gone. With `only_of_ranks`, it spares those that
/// have no rank's environment.
void end_orphans(bool only_of_ranks = false);

}  // namespace isograd
