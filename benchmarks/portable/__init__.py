"""Run the package's compiled programs through JAX, where TensorFlow cannot drive the device."""
