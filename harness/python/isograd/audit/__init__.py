"""A rank's side of `isograd audit`. It only looks: no collective, no random number, and no change to a tensor."""
