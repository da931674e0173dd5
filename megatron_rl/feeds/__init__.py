"""Where batches come from: live rollouts, a replay or demonstrations, behind one protocol."""
