"""Random changes of camera and scene, to which the robust encoder learns to be invariant."""
