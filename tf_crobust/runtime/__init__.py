"""What any long TensorFlow job needs: devices, the two Keras versions, signals and progress."""
