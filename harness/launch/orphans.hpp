#pragma once

namespace isograd {

/// From now on, a descendant whose parent ends becomes this process's child, whatever session it has moved to.
void adopt_orphans();

/// Kills those, and in turn their children, and waits until they are gone.
void end_orphans();

}  // namespace isograd
