"""What the JAX engine and the JAX recorder share."""
