"""The back end for Keras models and SavedModels."""
